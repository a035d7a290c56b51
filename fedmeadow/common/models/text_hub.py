"""A text encoder from the Hugging Face Hub or a folder. Only the server comes here."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.settings import Model
from fedmeadow.common.config.sources import HUB
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.models.spec import TextEncoder
from fedmeadow.common.models.text_backbone import TOKENIZER, encoder_config, quiet_transformers
from fedmeadow.common.text import printable
from fedmeadow.common.text_file import read_text

_POOLING = "1_Pooling/config.json"  # as sentence-transformers stores it
# No code and no pickle is ever fetched.
_FILES = (
    *("config.json", "model*.safetensors*", _POOLING),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "s*.model"),
)
_ADAPTED = ".base_layer."  # where peft moves a layer's own weights


def describe_encoder(model: Model) -> TextEncoder:
    folder = _folder(name := model.names[0])
    try:
        settings = json.loads(read_text(folder / "config.json"))
        pooling = json.loads(read_text(folder / _POOLING)) if (folder / _POOLING).exists() else {}
    except ValueError as error:
        raise InputError(f"model.name = '{name}' cannot be read: {error}") from None
    config, (tokenizer, longest, words) = encoder_config(settings), _tokenizer(folder)
    if not config.vocab_size / 2 < words <= config.vocab_size:
        raise InputError(f"model.name = '{name}' lacks its tokenizer, or has another model's.")
    # RoBERTa and its kin keep two positions for themselves.
    positions = getattr(config, "max_position_embeddings", longest) - 2
    return TextEncoder(
        config=json.dumps(settings, sort_keys=True),
        tokenizer_bytes=len(tokenizer),
        max_tokens=min(model.max_tokens, longest, positions),
        pooling="first" if pooling.get("pooling_mode_cls_token") else "mean",
        lora_rank=model.lora_rank * (model.tune == "lora"),
    )


def encoder_arrays(name: str, fresh: Arrays) -> Arrays:
    """The published ones among a backbone's `fresh` arrays: all but the adapters."""
    transformers, folder = import_extra("transformers", "text", name), _folder(name)
    try:
        with quiet_transformers():
            published, report = transformers.AutoModel.from_pretrained(
                folder,
                config=encoder_config(json.loads(read_text(folder / "config.json"))),
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
    except Exception as error:
        raise InputError(f"The weights of '{name}' cannot be read: {_short(error)}") from None
    state = published.state_dict()
    arrays = {TOKENIZER: np.frombuffer(_tokenizer(folder)[0], np.uint8).copy()}
    for key in (key for key in fresh if key != TOKENIZER and ".lora_" not in key):
        own = key.removeprefix("transformer.").replace(_ADAPTED, ".")
        if own in report["missing_keys"] or not state[own].isfinite().all():
            raise InputError(f"The weights of '{name}' lack '{own}', or it is not finite.")
        arrays[key] = state[own].numpy().copy()
    return arrays


def _folder(name: str) -> Path:
    """Once it is in the Hub's cache, nothing is asked of the network."""
    import_extra("transformers", "text", f"model.name = '{name}'")
    if not (folder := Path(repository := name.removeprefix(HUB))).is_absolute():
        folder = _snapshot(repository, cached=True) or _snapshot(repository, cached=False) or folder
    if not _is_whole(folder):
        raise InputError(
            f"model.name = '{name}' has no config.json and model.safetensors. Weights in a "
            "pickle, such as pytorch_model.bin, can run code, and are not read."
        )
    return folder


def _snapshot(repository: str, cached: bool) -> Path | None:
    hub = import_extra("huggingface_hub", "text", repository)
    try:
        with quiet_transformers():
            found = hub.snapshot_download(
                repository, allow_patterns=list(_FILES), local_files_only=cached
            )
    except Exception as error:
        if cached:
            return None
        raise InputError(
            f"model.name = '{HUB}{repository}' could not be downloaded. Check the name. Without a "
            f"connection, set model.name to {HUB}FOLDER, with a copy of its files. {_short(error)}"
        ) from None
    return Path(found) if _is_whole(Path(found)) or not cached else None


def _is_whole(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _tokenizer(folder: Path) -> tuple[bytes, int, int]:
    """As the JSON of the tokenizers library; the most tokens that it is for; and its words."""
    stamps = tuple((file.name, file.stat().st_mtime_ns) for file in sorted(folder.iterdir()))
    return _read_tokenizer(folder, stamps)


@lru_cache(maxsize=2)
def _read_tokenizer(folder: Path, _stamps: object) -> tuple[bytes, int, int]:
    transformers = import_extra("transformers", "text", str(folder))
    try:
        with quiet_transformers():
            found: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        return found.backend_tokenizer.to_str().encode(), int(found.model_max_length), len(found)
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} cannot be used: {_short(error)}") from None


def _short(error: Exception) -> str:
    return printable(explain(error), 300)
