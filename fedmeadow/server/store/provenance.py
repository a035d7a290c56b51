"""Digests of all that decides a model beside its settings: data, others' code, and weights."""

import hashlib
from contextlib import suppress
from importlib import import_module
from typing import Any

from pydantic import BaseModel

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import is_factory
from fedmeadow.common.models.weights_file import locate_weights
from fedmeadow.server.store.own_code import code_digest
from fedmeadow.strategies.registry import METHODS, part_class, split_method

WEIGHTS = "model.pretrained"
_when_loaded: dict[object, str] = {}


class Provenance(BaseModel, frozen=True):
    data: str  # the pixels and labels
    arrangement: str = ""  # the splits, and the names of classes and sites
    code: dict[str, str] = {}  # by outside method and model factory; and the pre-trained file

    def changes(self, now: "Provenance") -> list[str]:
        """What differs. A digest that either side lacks is no difference."""
        same = self.data == now.data and self.arrangement in ("", now.arrangement)
        code = (
            name if name == WEIGHTS else f"the code of '{name}'"
            for name in changed(self.code, now.code)
        )
        return [*([] if same else ["the data"]), *code]


def code_digests(experiment: Experiment) -> dict[str, str]:
    """By the name of each outside method and model factory."""
    outside = (name for name in split_method(experiment.method) if name not in METHODS)
    own: dict[str, Any] = {name: part_class(name) for name in outside}
    for name in filter(is_factory, experiment.model.names):
        module, attribute = name.split(":")
        with suppress(Exception):  # building the model says what is wrong with it
            own[name] = getattr(import_module(module), attribute)
    return {name: _running_digest(found) for name, found in own.items()}


def weights_digest(experiment: Experiment) -> dict[str, str]:
    """Of the pre-trained file or the text encoder's weights, if they are still there."""
    if experiment.data.kind == "text":
        from fedmeadow.common.models.text.hub import encoder_digest  # it loads PyTorch

        with suppress(InputError, OSError):
            digest = encoder_digest(experiment.model.names[0])
            return {WEIGHTS: digest} if digest else {}
    source = experiment.model.pretrained
    if isinstance(source, str):
        with suppress(InputError), locate_weights(source).open("rb") as file:
            return {WEIGHTS: hashlib.file_digest(file, "sha256").hexdigest()}
    return {}


def changed(stored: dict[str, str], now: dict[str, str]) -> list[str]:
    return sorted(name for name in stored.keys() & now.keys() if stored[name] != now[name])


def blend(first: str, second: str) -> str:
    """A digest that equals neither, for a result that two versions had a hand in."""
    return first if first == second else hashlib.sha256((first + second).encode()).hexdigest()


def _running_digest(found: Any) -> str:
    """Python goes on running what it loaded, however the files are edited after that."""
    now = code_digest(found)
    return blend(_when_loaded.setdefault(found, now), now)
