"""A model's files from the Hugging Face Hub or a folder. No code and no pickle is ever fetched.

Only the server asks for files. A client builds the model from the description in its spec.
"""

import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmeadow.common.config.data_table import HUB, Kind
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.text import printable
from fedmeadow.common.text_file import read_text

if TYPE_CHECKING:
    from torch import Tensor

EXTRA = "transformers"
_USER = "A model of Hugging Face"
_CONFIG = "config.json"
_WEIGHTS = "model*.safetensors"
# These keys of a configuration can name code, or kernels to fetch.
_UNSAFE = ("auto_map", "implementation", "quantization", "custom_", "kernel", "transformers_")
_OF_IMAGES = {"num_channels", "image_size", "vision_config", "pretrained_cfg"}


def is_hub_model(architecture: str) -> bool:
    """Say whether a model's name has the form `hf:OWNER/NAME` or `hf:FOLDER`."""
    return architecture.startswith(HUB) and architecture != HUB


def transformers() -> Any:
    """Return the library, or say which extra has it."""
    return import_extra("transformers", EXTRA, _USER)


def hub_client() -> Any:
    """Return the Hub's client library, or say which extra has it."""
    return import_extra("huggingface_hub", EXTRA, _USER)


def kind_read_by(name: str) -> Kind | None:
    """Return the kind of data that a model reads, or None if its files cannot be had here."""
    with suppress(InputError):
        return "text" if _OF_IMAGES.isdisjoint(read_config(name)) else "images"
    return None


def read_config(name: str) -> dict[str, Any]:
    """Return what a model's config.json holds."""
    file = small_file(name, _CONFIG)
    if file is None:
        raise _incomplete(name)
    try:
        return dict(json.loads(read_text(file)))
    except (TypeError, ValueError) as error:
        raise InputError(f"model.name = '{name}' cannot be read: {error}") from None


def small_file(name: str, file: str) -> Path | None:
    """Return one file of a model without its weights, or None if the model has no such file."""
    repository = name.removeprefix(HUB)
    if Path(repository).is_absolute():
        return Path(repository, file) if Path(repository, file).is_file() else None
    client = hub_client()
    try:
        # What is cached already stays at its commit.
        config = client.try_to_load_from_cache(repository, _CONFIG)
        commit = Path(config).parent.name if isinstance(config, str) else None
        found = client.try_to_load_from_cache(repository, file)
        if found is None:
            with quiet_transformers():
                found = client.hf_hub_download(repository, file, revision=commit)
    except client.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise _not_downloaded(name, error) from None
    return Path(found) if isinstance(found, str) else None


def folder_of(name: str, others: Sequence[str] = ()) -> Path:
    """Return the folder of a model's weights, with the `others` of its files that it has.

    Once the weights are in the Hub's cache, they are not updated.
    """
    transformers()
    folder = _local_folder(name)
    if folder is None:
        patterns = [_CONFIG, f"{_WEIGHTS}*", *others]
        try:
            with quiet_transformers():
                found = hub_client().snapshot_download(
                    name.removeprefix(HUB), allow_patterns=patterns
                )
        except Exception as error:
            raise _not_downloaded(name, error) from None
        folder = Path(found)
    if not _is_whole(folder):
        raise _incomplete(name)
    return folder


def weights_digest(name: str) -> str | None:
    """Return a digest of the published weights, or None if they are not on this machine."""
    with suppress(InputError, OSError):
        folder = _local_folder(name)
        if folder and _is_whole(folder):
            digest = hashlib.sha256()
            for weights in sorted(folder.glob(_WEIGHTS)):
                with weights.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            return digest.hexdigest()
    return None


def safe_config(settings: Mapping[str, Any]) -> Any:
    """Return these settings as a configuration of transformers.

    A peer may have written them, so those that can name code are left out.
    """
    with quiet_transformers():
        return transformers().AutoConfig.for_model(**_without_code(settings))


def published_weights(name: str, folder: Path, kind: Any, config: Any) -> "dict[str, Tensor]":
    """Return the arrays of a model of this class and configuration that the folder has."""
    import torch  # choosing the kind of data needs no PyTorch

    try:
        with quiet_transformers():
            published, report = kind.from_pretrained(
                folder,
                config=config,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
    except Exception as error:
        raise InputError(f"The weights of '{name}' cannot be read: {short(error)}") from None
    state = published.state_dict()
    return {key: state[key] for key in state if key not in report["missing_keys"]}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Keep transformers from listing each unused head, and from drawing bars over a run's own."""
    logging = transformers().utils.logging
    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()


def short(error: Exception) -> str:
    """Return a library's error in a few lines."""
    return printable(explain(error), 300)


def _without_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key.startswith("_") or key.endswith("dtype") or _may_name_code(key, value))
    }


def _may_name_code(key: str, value: object) -> bool:
    """A convolution's kernel has a size, and names nothing."""
    is_size = all(type(each) is int for each in (value if isinstance(value, list) else [value]))
    return any(word in key for word in _UNSAFE) and not ("kernel_size" in key and is_size)


def _local_folder(name: str) -> Path | None:
    """Return the folder that the name gives, or the cached one if that has the weights."""
    repository = name.removeprefix(HUB)
    if Path(repository).is_absolute():
        return Path(repository)
    with suppress(ValueError):  # the download says what is wrong with the name
        config = hub_client().try_to_load_from_cache(repository, _CONFIG)
        if isinstance(config, str) and _is_whole(Path(config).parent):
            return Path(config).parent
    return None


def _is_whole(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and any(folder.glob(_WEIGHTS))


def _incomplete(name: str) -> InputError:
    return InputError(
        f"model.name = '{name}' has no config.json and model.safetensors. Weights in a pickle, "
        "such as pytorch_model.bin, can run code, and are not read."
    )


def _not_downloaded(name: str, error: Exception) -> InputError:
    return InputError(
        f"model.name = '{name}' could not be downloaded. Check the name. Without a connection, "
        f"set model.name to {HUB}FOLDER, with a copy of its files. {short(error)}"
    )
