"""A user's own Dataset or arrays, from `dataset:package.module:factory`."""

import hashlib
import io
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import DATASET
from fedmeadow.common.data.labels.several import read_targets
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.source import Source, Split
from fedmeadow.common.errors import InputError, explain, raised_at
from fedmeadow.common.names.column_roles import usual_split

_REPEATED = 16  # examples that are read twice, to find a random transform


class _Example(NamedTuple):
    origin: str
    image: Path | bytes | Array
    cells: dict[str, Any]


def read_factory(name: str, reading: Reading) -> tuple[Source, str]:
    found = re.fullmatch(rf"{DATASET}(\w+(?:\.\w+)*):(\w+)", name)
    if not found:
        raise InputError(f"data.source = '{name}' must read '{DATASET}package.module:factory'.")
    with _users_code(name), _same_draws():
        made = getattr(import_module(found[1]), found[2])()
    return read_dataset(name, made, reading)


def read_dataset(name: str, made: Any, reading: Reading) -> tuple[Source, str]:
    """The source, and a digest of all its examples: nothing else tells whether they changed."""
    parts = _parts(name, made)
    digest = hashlib.sha256()
    columns: dict[str, list[dict[str, Any]]] = {}
    for split, part in parts.items():
        marks = []
        columns[split] = []
        for example in _examples(name, split, part, reading):
            marks.append(_mark(example))
            columns[split].append(example.cells)
        again = islice(_examples(name, split, part, reading), _REPEATED)
        if list(map(_mark, again)) != marks[:_REPEATED]:
            raise InputError(
                f"{name} gives other examples each time that it is read. Remove its random "
                "transforms and its shuffling, and set data.augment instead."
            )
        digest.update(split.encode() + b"".join(marks))
    values = {split: [cells["label"] for cells in own] for split, own in columns.items()}
    main = [split for split in parts if split != "val" or "test" not in parts]
    names = _class_names(parts["train"])
    if any(_class_names(part) not in (None, names) for part in parts.values()):
        raise InputError(f"The splits of {name} number their classes differently: see `classes`.")
    names = reading.finding_columns or names
    validation = values["val"] if len(parts) == 3 else None
    targets = read_targets(name, [values[split] for split in main], names, reading, validation)
    classes = targets.classes
    labels = targets.labels
    notes = targets.notes
    digest.update(repr(classes).encode())

    def make(split: str, numbers: Array) -> Split:
        own = Split(
            numbers, lambda: (one[:2] for one in _examples(name, split, parts[split], reading))
        )
        sites, groups = ([str(c[m]) for c in columns[split] if m in c] for m in ("site", "group"))
        return replace(own, sites=sites, groups=groups)

    train, *test = map(make, main, labels)
    held = make("val", labels[-1]) if len(parts) == 3 else None
    source = Source(classes, train, test[0] if test else None, tuple(notes), validation=held)
    return source, digest.hexdigest()


def _parts(name: str, made: Any) -> dict[str, Any]:
    if isinstance(made, Mapping):
        parts = {usual_split(str(key)): part for key, part in made.items()}
        if "train" not in parts or "" in parts or len(parts) < len(made):
            raise InputError(f"{name}: its splits must be 'train', 'validation' and 'test'.")
        return {split: parts[split] for split in ("train", "test", "val") if split in parts}
    if isinstance(made, tuple) and len(made) == 2 and not _are_arrays(made):
        return {"train": made[0], "test": made[1]}
    return {"train": made}


def _are_arrays(part: Any) -> bool:
    return isinstance(part, tuple) and len(part) == 2 and hasattr(part[0], "dtype")


def _class_names(part: Any) -> list[str] | None:
    while not hasattr(part, "classes") and hasattr(part, "dataset"):  # as in a Subset
        part = part.dataset
    return [str(name) for name in part.classes] if hasattr(part, "classes") else None


def _examples(name: str, split: str, part: Any, reading: Reading) -> Iterator[_Example]:
    with _users_code(name):
        if _are_arrays(part):
            items: Any = zip(*part, strict=True)
        elif hasattr(part, "__len__") and not hasattr(part, "__iter__"):
            items = (part[number] for number in range(len(part)))
        else:
            items = part
        for number, item in enumerate(items):
            origin = f"{name}, {split} example {number}"
            if isinstance(item, Mapping):
                keys = list(map(str, item))
                reading.check_has_named(origin, keys)
                found = {
                    m: reading.find(origin, keys, m) for m in ("image", "label", "site", "group")
                }
                cells = {m: item[keys[place]] for m, place in found.items() if place is not None}
                places = reading.find_findings(origin, keys)
                if places:
                    cells["label"] = [item[keys[place]] for place in places if place is not None]
            else:
                reading.check_has_named(origin, [])
                is_pair = isinstance(item, tuple | list) and len(item) == 2
                cells = {"image": item[0], "label": item[1]} if is_pair else {}
            if not {"image", "label"} <= cells.keys():
                raise InputError(f"{origin} is no (image, label), and no dict with those keys.")
            image = _image(origin, cells.pop("image"))
            yield _Example(origin, image, {m: _plain(origin, m, v) for m, v in cells.items()})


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


@contextmanager
def _same_draws() -> Iterator[None]:
    """Every process calls the factory, and a `random_split` in it must give each the same."""
    from fedmeadow.common.device import seeded  # loads PyTorch

    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with seeded(0):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
