"""A text encoder from the Hugging Face Hub or a folder. Only the server comes here."""

import json
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.cache_folder import cache_folder
from fedmeadow.common.config.data_table import HUB
from fedmeadow.common.config.settings import Model
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.published import hub
from fedmeadow.common.modalities.published.lora import published_name
from fedmeadow.common.modalities.text.backbone import TOKENIZER, check_prompt, encoder_config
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

_USUAL_TOKENS = 256
_LISTINGS = "hub-files-1"  # a folder of the cache, with the version of its format
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_FILES = (
    POOLING_FILE,
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "s*.model"),
)


def describe_encoder(model: Model) -> TextEncoder:
    """Return the encoder's shape, and how it reads and pools a text."""
    name = model.names[0]
    folder = hub.folder_of(name, _FILES)
    settings = hub.read_config(name)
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


def encoder_arrays(name: str, fresh: Arrays) -> Arrays:
    """Return the published values of a backbone's `fresh` arrays: all but the adapters'."""
    folder = hub.folder_of(name, _FILES)
    config = encoder_config(hub.read_config(name))
    state = hub.published_weights(name, folder, hub.transformers().AutoModel, config)
    arrays = {TOKENIZER: np.frombuffer(_tokenizer(folder)[0], np.uint8).copy()}
    for key in fresh:
        weight = published_name(key.removeprefix("transformer."))
        if key == TOKENIZER or weight is None:
            continue
        if weight not in state or not state[weight].isfinite().all():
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
    commit = folder.name
    try:
        with hub.quiet_transformers():
            if file not in _published_files(repository, commit):
                return None
            return Path(hub.hub_client().hf_hub_download(repository, file, revision=commit))
    except Exception as error:
        raise InputError(
            f"The cache may hold only a part of model.name = '{name}', and the Hub could not be "
            f"asked for {printable(file)}. Run once with a connection, or set model.name to "
            f"{HUB}FOLDER, with a copy of all its files. {WITHOUT_FILES} {hub.short(error)}"
        ) from None


def _published_files(repository: str, commit: str) -> list[str]:
    """A commit never changes, so the Hub is asked for its files once."""
    listing = cache_folder() / _LISTINGS / f"{commit}.json"
    with suppress(OSError, ValueError):
        return TypeAdapter(list[str]).validate_json(listing.read_bytes())
    files: list[str] = hub.hub_client().list_repo_files(repository, revision=commit)
    with suppress(OSError):  # a cache may be read-only
        write_text(listing, json.dumps(files))
    return files


def _tokenizer(folder: Path) -> tuple[bytes, int, int]:
    """Return the tokenizer's JSON, the most tokens that it is for, and its number of words."""
    stamps = tuple((file.name, file.stat().st_mtime_ns) for file in sorted(folder.iterdir()))
    return _read_tokenizer(folder, stamps)


@lru_cache(maxsize=2)
def _read_tokenizer(folder: Path, _stamps: object) -> tuple[bytes, int, int]:
    transformers = hub.transformers()
    try:
        with hub.quiet_transformers():
            found: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        return found.backend_tokenizer.to_str().encode(), int(found.model_max_length), len(found)
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} cannot be used: {hub.short(error)}") from None
