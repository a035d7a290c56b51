"""How a model's sentence-transformers files say that a text becomes one vector."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.text.spec import Pooling
from fedmeadow.common.text import printable
from fedmeadow.common.text_file import read_text

POOLING_FILE = "1_Pooling/config.json"
WITHOUT_FILES = 'Or set model.pooling to "mean", "first" or "last", to use its transformer alone.'
# A file of the model by its name, or None if the model has none.
FindFile = Callable[[str], Path | None]

_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean",  # features have a fixed length, so the divisor cancels
    "cls": "first",
    "lasttoken": "last",
}
# Earlier releases of sentence-transformers wrote a switch for each mode.
_SWITCH = "pooling_mode_"
_RENAMED = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_APPLIED = ("Transformer", "Pooling", "Normalize")
T = TypeVar("T")


@dataclass(frozen=True)
class Recipe:
    """What is done around the transformer."""

    pooling: Pooling = "mean"
    prompt: str = ""
    lower_case: bool = False
    max_tokens: int | None = None


class _Module(BaseModel):
    type: str
    path: str = ""


class _Reading(BaseModel):
    max_seq_length: int | None = Field(None, ge=3)
    do_lower_case: bool = False


class _Prompts(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


def published_recipe(name: str, find: FindFile, prompt: str) -> Recipe:
    """Follow the model's files, and refuse what cannot be followed. A given `prompt` wins."""
    pooling = _read(name, _find_pooling(name, find), dict[str, Any], {})
    reading = _read(name, find("sentence_bert_config.json"), _Reading, _Reading())
    named = _read(name, find("config_sentence_transformers.json"), _Prompts, _Prompts())
    prompt = prompt or named.prompts.get(named.default_prompt_name or "") or ""
    if prompt and not pooling.get("include_prompt", True):
        raise _unsupported(name, "leaves its prompt out of the pooling")
    return Recipe(_mode(name, pooling), prompt, reading.do_lower_case, reading.max_seq_length)


def first_or_mean(name: str, folder: Path) -> Pooling:
    """Return the pooling of the runs of 0.3, which knew one switch."""
    file = folder / POOLING_FILE
    pooling = _read(name, file if file.exists() else None, dict[str, Any], {})
    return "first" if pooling.get("pooling_mode_cls_token") else "mean"


def _find_pooling(name: str, find: FindFile) -> Path | None:
    modules = _read(name, find("modules.json"), list[_Module], [])
    listed = ""
    for module in modules:
        kind = module.type.rpartition(".")[2]
        if kind not in _APPLIED or not module.type.startswith("sentence_transformers."):
            raise _unsupported(name, f"has a module of the kind '{printable(module.type)}'")
        if kind == "Pooling":
            listed = f"{module.path}/config.json"
    file = find(listed or POOLING_FILE)
    if listed and not file:
        raise InputError(
            f"model.name = '{name}' lacks {printable(listed)}, which its modules.json lists. "
            f"Restore that file. {WITHOUT_FILES}"
        )
    return file


def _mode(name: str, pooling: dict[str, Any]) -> Pooling:
    stated = pooling.get("pooling_mode")
    if stated is None:
        switches = [key for key, is_on in pooling.items() if is_on and key.startswith(_SWITCH)]
        stated = [switch.removeprefix(_SWITCH) for switch in switches] or "mean"
    modes = stated if isinstance(stated, list) else [stated]
    mode = " and ".join(_RENAMED.get(str(word), str(word)) for word in modes)
    if mode not in _POOLINGS:
        raise _unsupported(name, f"pools its tokens by '{printable(mode)}'")
    return _POOLINGS[mode]


def _read(name: str, file: Path | None, shape: type[T], if_absent: T) -> T:
    if file is None:
        return if_absent
    try:
        return TypeAdapter(shape).validate_python(json.loads(read_text(file)))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip()
    except ValueError as error:
        cause = str(error)
    raise InputError(f"model.name = '{name}' cannot be read: {file}: {printable(cause)}")


def _unsupported(name: str, what: str) -> InputError:
    return InputError(
        f"model.name = '{name}' {what}, which FedMeadow cannot do. Choose another model. "
        f"{WITHOUT_FILES}"
    )
