"""A user's own Dataset or arrays, from `dataset:package.module:factory`."""

import hashlib
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import DATASET
from fedmeadow.common.data.listing import Listing, RawImage
from fedmeadow.common.data.readers.dataset_parts import (
    class_names,
    matched_by_name,
    origins_of,
    path_of,
)
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError, explain, raised_at
from fedmeadow.common.names.column_roles import usual_split

_REPEATED = 16  # examples that are read twice, to find a random transform


class _Example(NamedTuple):
    origin: str
    image: Path | bytes | Array
    cells: dict[str, Any]


def read_factory(name: str, reading: Reading) -> tuple[Listing, str]:
    """Call the factory that `name` names, and return what `read_dataset` does."""
    found = re.fullmatch(rf"{DATASET}(\w+(?:\.\w+)*):(\w+)", name)
    if not found:
        raise InputError(f"data.source = '{name}' must read '{DATASET}package.module:factory'.")
    from fedmeadow.common.device import same_draws  # loads PyTorch

    # Every process calls the factory, and a `random_split` in it must give each the same.
    with _users_code(name), same_draws():
        made = getattr(import_module(found[1]), found[2])()
    return read_dataset(name, made, reading)


def read_dataset(name: str, made: Any, reading: Reading) -> tuple[Listing, str]:
    """Return the listing, and a digest of all examples: nothing else tells whether they changed."""
    parts = splits_of(name, made)
    names = class_names(parts["train"])
    if names and any(class_names(part) not in (None, names) for part in parts.values()):
        raise InputError(f"The splits of {name} number their classes differently: see `classes`.")
    listing = Listing(name, label_names=reading.finding_columns or names or ())
    digest = hashlib.sha256()
    origins = []
    files = []
    for split, part in parts.items():
        examples = partial(_examples, name, split, part, reading)
        marks = []
        rows = []
        for example in examples():
            marks.append(_mark(example))
            rows.append(example.cells)
            files.append(example.image.as_posix() if isinstance(example.image, Path) else "")
        if list(map(_mark, islice(examples(), _REPEATED))) != marks[:_REPEATED]:
            raise InputError(
                f"{name} gives other examples each time that it is read. Remove its random "
                "transforms and its shuffling, and set data.augment instead."
            )
        digest.update(split.encode() + b"".join(marks))
        sites, groups = (
            [str(cells[meaning]) if meaning in cells else None for cells in rows]
            for meaning in ("site", "group")
        )
        origins += origins_of(part, len(rows))
        labels = [cells["label"] for cells in rows]
        listing.add(f"{name}, {split}", labels, split, partial(_images, examples), sites, groups)
    if len(origins) == len(files) and not reading.data.as_0_3:
        listing.paths = lambda: [
            file or path_of(origin) for file, origin in zip(files, origins, strict=True)
        ]
        if not reading.finding_columns:
            listing.label_names, matched = matched_by_name(name, origins, listing.labels)
            if matched != listing.labels:
                listing.labels = matched
                digest.update(repr(matched).encode())
    digest.update(repr(list(listing.label_names)).encode())
    return listing, digest.hexdigest()


def splits_of(name: str, made: Any) -> dict[str, Any]:
    """Return the examples by split, from one set of them, a pair of sets, or a dict of sets."""
    if isinstance(made, Mapping):
        parts = {usual_split(str(key)): part for key, part in made.items()}
        if "train" not in parts or "" in parts or len(parts) < len(made):
            raise InputError(f"{name}: its splits must be 'train', 'validation' and 'test'.")
        return {split: parts[split] for split in ("train", "test", "val") if split in parts}
    if isinstance(made, tuple) and len(made) == 2 and not is_pair(made):
        return {"train": made[0], "test": made[1]}
    return {"train": made}


def is_frame(part: Any) -> bool:
    """Say whether it is a DataFrame, without importing a library that has them."""
    return hasattr(part, "columns") and hasattr(part, "dtypes")


def is_pair(part: Any) -> bool:
    """Say whether it is `(inputs, labels)`, as opposed to examples or `(train, test)`."""
    if not isinstance(part, tuple) or len(part) != 2:
        return False
    inputs, labels = part
    if is_frame(inputs):
        return not is_frame(labels) or set(inputs.columns).isdisjoint(labels.columns)
    if isinstance(inputs, list) and inputs:
        first = inputs[0]
        is_row = isinstance(first, list) and all(isinstance(cell, int | float) for cell in first)
        return is_row or not isinstance(first, tuple | list | Mapping)
    return hasattr(inputs, "dtype")


def _images(examples: Callable[[], Iterator[_Example]]) -> Iterator[RawImage]:
    return ((example.origin, example.image) for example in examples())


def _examples(name: str, split: str, part: Any, reading: Reading) -> Iterator[_Example]:
    with _users_code(name):
        if is_pair(part):
            labels = np.asarray(part[1]) if is_frame(part[1]) else part[1]
            if len(part[0]) != len(labels):
                raise InputError(f"{name} has {len(part[0]):,} inputs and {len(labels):,} labels.")
            items: Any = zip(part[0], labels, strict=True)
        elif hasattr(part, "__len__") and not hasattr(part, "__iter__"):
            items = (part[number] for number in range(len(part)))
        else:
            items = part
        for number, item in enumerate(items):
            origin = f"{name}, {split} example {number}"
            cells = _cells(origin, item, reading)
            if not {"image", "label"} <= cells.keys():
                raise InputError(f"{origin} is no (image, label), and no dict with those keys.")
            image = _image(origin, cells.pop("image"))
            plain = {meaning: _plain(origin, meaning, cell) for meaning, cell in cells.items()}
            yield _Example(origin, image, plain)


def _cells(origin: str, item: Any, reading: Reading) -> dict[str, Any]:
    """Return an example's parts by meaning."""
    keys = list(map(str, item)) if isinstance(item, Mapping) else []
    reading.check_has_named(origin, keys)
    if isinstance(item, tuple | list) and len(item) == 2:
        return {"image": item[0], "label": item[1]}
    found = reading.find_all(origin, keys, "image", "label", "site", "group")
    cells = {meaning: item[key] for meaning, key in found.items()}
    if reading.finding_columns:
        cells["label"] = [item[key] for key in reading.find_findings(origin, keys)]
    return cells


def _plain(origin: str, meaning: str, value: Any) -> Any:
    values = np.asarray(value)
    if meaning == "label" and values.ndim == 1 and (values.size != 1 or isinstance(value, list)):
        return values.tolist()
    if values.size != 1:
        raise InputError(f"{origin} has {values.size} values for its {meaning}.")
    return values.item()


def _image(origin: str, image: Any) -> Path | bytes | Array:
    if isinstance(image, str | Path):
        return Path(image)
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        if image.mode in ("L", "RGB") and not image.getexif() and not image.has_transparency_data:
            return np.asarray(image)
        kind = "TIFF" if image.mode in ("CMYK", "F", "I") else "PNG"
        file = io.BytesIO()
        image.save(file, kind, exif=image.getexif())
        return file.getvalue()
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        raise InputError(
            f"{origin}: the shape {pixels.shape} is not of one image with 1 or 3 channels."
        )
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not 0 <= pixels.min() <= pixels.max() <= white * 1.001:  # resizing may overshoot by a hair
        raise InputError(
            f"{origin}: its pixels run from {pixels.min():g} to {pixels.max():g}. Give bytes, or "
            "floats from 0 to 1. In place of Normalize, set model.mean and model.std."
        )
    scaled: Array = np.rint(pixels * (255 / white)).astype(np.uint8)
    return scaled


def _mark(example: _Example) -> bytes:
    image = example.image
    content = image.read_bytes() if isinstance(image, Path) else image
    if isinstance(content, np.ndarray):
        content = repr(content.shape).encode() + content.tobytes()
    return hashlib.sha256(repr(example.cells).encode() + content).digest()


@contextmanager
def _users_code(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed at {raised_at(error)}: {explain(error)}") from error
