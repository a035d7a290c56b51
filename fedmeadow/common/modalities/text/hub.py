"""A text encoder from the Hugging Face Hub or a folder. Only the server comes here."""

import hashlib
import json
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.cache_folder import cache_folder
from fedmeadow.common.config.data_table import HUB
from fedmeadow.common.config.settings import Model
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.modalities.text.backbone import (
    TOKENIZER,
    check_prompt,
    encoder_config,
    quiet_transformers,
)
from fedmeadow.common.modalities.text.sentence_files import (
    POOLING_FILE,
    WITHOUT_FILES,
    Recipe,
    first_or_mean,
    published_recipe,
)
from fedmeadow.common.modalities.text.spec import TextEncoder
from fedmeadow.common.storage import write_text
from fedmeadow.common.text import printable
from fedmeadow.common.text_file import read_text

_USUAL_TOKENS = 256
_LISTINGS = "hub-files-1"  # a folder of the cache, with the version of its format
_WEIGHTS = "model*.safetensors"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
# No code and no pickle is ever fetched.
_FILES = (
    *("config.json", "model*.safetensors*", POOLING_FILE),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "s*.model"),
)
_ADAPTED = ".base_layer."  # where peft moves a layer's own weights


def describe_encoder(model: Model) -> TextEncoder:
    """Return the encoder's shape, and how it reads and pools a text."""
    name = model.names[0]
    folder = _folder(name)
    try:
        settings = json.loads(read_text(folder / "config.json"))
    except ValueError as error:
        raise InputError(f"model.name = '{name}' cannot be read: {error}") from None
    config = encoder_config(settings)
    recipe = _recipe(model, folder)
    tokenizer, longest, words = _tokenizer(folder)
    if not config.vocab_size / 2 < words <= config.vocab_size:
        raise InputError(f"model.name = '{name}' lacks its tokenizer, or has another model's.")
    wanted = model.max_tokens or min(recipe.max_tokens or _USUAL_TOKENS, _USUAL_TOKENS)
    # RoBERTa and its kin keep two positions for themselves.
    positions = getattr(config, "max_position_embeddings", longest) - 2
    encoder = TextEncoder(
        config=json.dumps(settings, sort_keys=True),
        tokenizer_bytes=len(tokenizer),
        max_tokens=min(wanted, longest, positions),
        pooling=recipe.pooling,
        lora_rank=model.lora_rank if model.tune == "lora" else 0,
        prompt=recipe.prompt,
        lower_case=recipe.lower_case,
    )
    if encoder.prompt:
        check_prompt(encoder, tokenizer)
    return encoder


def encoder_digest(name: str) -> str | None:
    """Return a digest of the published weights, or None if they are not on this machine."""
    repository = name.removeprefix(HUB)
    is_local = Path(repository).is_absolute()
    folder = Path(repository) if is_local else _snapshot(repository, cached=True)
    if not (folder and _is_whole(folder)):
        return None
    digest = hashlib.sha256()
    for weights in sorted(folder.glob(_WEIGHTS)):
        with weights.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def encoder_arrays(name: str, fresh: Arrays) -> Arrays:
    """Return the published values of a backbone's `fresh` arrays: all but the adapters'."""
    transformers = import_extra("transformers", "text", name)
    folder = _folder(name)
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
    for key in fresh:
        if key == TOKENIZER or ".lora_" in key:
            continue
        weight = key.removeprefix("transformer.").replace(_ADAPTED, ".")
        if weight in report["missing_keys"] or not state[weight].isfinite().all():
            raise InputError(f"The weights of '{name}' lack '{weight}', or it is not finite.")
        arrays[key] = state[weight].numpy().copy()
    return arrays


def _recipe(model: Model, folder: Path) -> Recipe:
    name = model.names[0]
    if model.pooling == "first-or-mean":
        return Recipe(first_or_mean(name, folder), model.prompt)
    if model.pooling != "auto":
        return Recipe(model.pooling, model.prompt)
    find = partial(_find_file, name, folder)
    for file in _TOKENIZER_FILES:  # without these, transformers would guess the tokenizer's rules
        find(file)
    return published_recipe(name, find, model.prompt)


def _find_file(name: str, folder: Path, file: str) -> Path | None:
    """Return a file of the model, or None if it has none.

    Another program may have cached a part of a model, so only the Hub can say that it has none.
    """
    if (folder / file).is_file():
        return folder / file
    repository = name.removeprefix(HUB)
    if Path(repository).is_absolute():
        return None
    hub = import_extra("huggingface_hub", "text", name)
    commit = folder.name
    try:
        with quiet_transformers():
            if file not in _published_files(hub, repository, commit):
                return None
            return Path(hub.hf_hub_download(repository, file, revision=commit))
    except Exception as error:
        raise InputError(
            f"The cache may hold only a part of model.name = '{name}', and the Hub could not be "
            f"asked for {printable(file)}. Run once with a connection, or set model.name to "
            f"{HUB}FOLDER, with a copy of all its files. {WITHOUT_FILES} {_short(error)}"
        ) from None


def _published_files(hub: Any, repository: str, commit: str) -> list[str]:
    """A commit never changes, so the Hub is asked for its files once."""
    listing = cache_folder() / _LISTINGS / f"{commit}.json"
    with suppress(OSError, ValueError):
        return TypeAdapter(list[str]).validate_json(listing.read_bytes())
    files: list[str] = hub.list_repo_files(repository, revision=commit)
    with suppress(OSError):  # a cache may be read-only
        write_text(listing, json.dumps(files))
    return files


def _folder(name: str) -> Path:
    """Return the folder of the weights. Once they are in the Hub's cache, they are not updated."""
    import_extra("transformers", "text", f"model.name = '{name}'")
    repository = name.removeprefix(HUB)
    folder = Path(repository)
    if not folder.is_absolute():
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
    return (folder / "config.json").is_file() and any(folder.glob(_WEIGHTS))


def _tokenizer(folder: Path) -> tuple[bytes, int, int]:
    """Return the tokenizer's JSON, the most tokens that it is for, and its number of words."""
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
