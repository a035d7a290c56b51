"""NumPy's .npz, with the array names of Keras, MedMNIST and the like."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.labels.several import read_targets
from fedmeadow.common.data.reading import NONE, USUAL, Reading
from fedmeadow.common.data.source import (
    Source,
    Split,
    array_split,
    as_text,
    listed_classes,
)
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import TEST, VALIDATION, heading_key
from fedmeadow.common.text import some

LARGEST_NPZ = 4 << 30
_WORDS = {
    "images": ("images", "image", "x", "data"),
    "labels": ("labels", "label", "y", "targets", "target"),
    "sites": ("sites", "site"),
    "groups": ("groups", "group"),
    "classes": ("classes", "classnames"),
}


def read_npz(file: Path, reading: Reading = USUAL) -> Source:
    arrays = _load(file)
    keys = {heading_key(name): name for name in arrays}
    words: dict[str, tuple[str, ...]] = dict(_WORDS)
    for meaning in ("image", "label", "site", "group"):
        named = heading_key(reading.column(meaning))
        if named:
            words[f"{meaning}s"] = () if named == NONE else (named,)
            if named != NONE and not {named, f"train{named}", f"{named}train"} & keys.keys():
                raise InputError(
                    f"{file} has no array '{reading.column(meaning)}'. It has: {some(arrays)}."
                )
    if reading.finding_columns:
        raise InputError(f"data.label-column: {file} has its findings in one array. Name that.")
    if reading.column("split"):
        raise InputError(f"data.split-column: {file} has its splits in the names of its arrays.")

    def take(meaning: str, split: str) -> Array | None:
        names = (key for word in words[meaning] for key in (split + word, word + split))
        return next((arrays.pop(keys.pop(name)) for name in names if name in keys), None)

    def first_split(*names: str) -> tuple[Array, Array, str] | None:
        for name in names:
            images = take("images", name)
            if images is not None:
                labels = take("labels", name)
                if labels is not None and labels.ndim == 2 and labels.shape[1] > 1:
                    return _channels_last(file, images), labels, name
                if labels is None or not labels.ndim or labels.size != len(labels):
                    raise InputError(f"{file} needs one label an image, as in 'y' or 'y_{name}'.")
                return _channels_last(file, images), labels.reshape(-1), name
        return None

    train = first_split("train", "")
    if not train:
        raise InputError(f"{file} has no array 'images', 'x' or 'x_train'. It has: {some(arrays)}.")
    found = [split for split in (train, first_split(*TEST)) if split]
    stored = _text(take("classes", ""))
    names, notes = (stored, []) if stored else listed_classes(file.parent)
    white = _white(file, [images for images, _, _ in found])
    try:
        third = first_split(*VALIDATION)
        if third and _white(file, [train[0], third[0]]) != white:
            raise InputError(f"{file}: its splits have different scales.")
        if third and (len(third[0]), *train[1].shape[1:]) != third[1].shape:
            raise InputError(f"{file}: its labels have the shape {third[1].shape}.")
    except InputError as error:
        third = None
        notes.append(f"The validation split is left out. {error}")
    if len({own.shape[1:] for _, own, _ in found}) > 1:
        raise InputError(f"{file}: its splits have different numbers of labels an image.")
    values = [own.tolist() for _, own, _ in found]
    targets = read_targets(file, values, names, reading, third[1].tolist() if third else None)
    notes += targets.notes

    def make(images: Array, labels: Array, name: str) -> Split:
        sites, groups = (_text(take(meaning, name)) for meaning in ("sites", "groups"))
        split = array_split(str(file), _scaled(images, white), labels)
        return replace(split, sites=sites, groups=groups)

    first, *test = (
        make(one[0], own, one[2]) for one, own in zip(found, targets.labels, strict=False)
    )
    validation = make(third[0], targets.labels[-1], third[2]) if third else None
    if arrays:
        notes.append(f"Arrays of {file} that are not used: {some(arrays)}.")
    return Source(
        targets.classes, first, test[0] if test else None, tuple(notes), validation=validation
    )


def _load(file: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > LARGEST_NPZ:
                raise InputError(f"{file} unpacks to more than the limit of 4 GiB. Use Parquet.")
        with np.load(file, allow_pickle=False) as stored:
            return {name: np.asarray(stored[name]) for name in stored}
    except InputError:
        raise
    except (EOFError, MemoryError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "allow_pickle" in str(error)
        cause = "it holds pickled objects, which are never loaded" if pickled else error
        raise InputError(f"{file} cannot be read as .npz: {cause}.") from None


def _channels_last(file: Path, images: Array) -> Array:
    """(N, H, W) or (N, H, W, 3). A fourth channel might be transparency, or a measurement."""
    if images.ndim == 4 and images.shape[3] > 4 and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)) or not images.size:
        raise InputError(f"{file}: the shape {images.shape} is not of images with 1 or 3 channels.")
    if images.dtype.kind not in "biuf":
        raise InputError(f"{file}: its images are {images.dtype}, not numbers.")
    images = images.astype(images.dtype.newbyteorder("="), copy=False)
    return images[..., 0] if images.shape[3:] == (1,) else images


def _white(file: Path, splits: list[Array]) -> int:
    """One scale for all splits."""
    if all(images.dtype == np.uint8 for images in splits):
        return 1 if max(images.max() for images in splits) == 1 else 255
    lows, highs = ([float(end(images)) for images in splits] for end in (np.min, np.max))
    low = float(np.min(lows))
    high = float(np.max(highs))
    white = 1 if high <= 1 else 65535 if splits[0].dtype == np.uint16 and high > 255 else 255
    # Small values above 1 may be standardised ones, or one split may have another scale.
    if not 0 <= low <= high <= white or (white > 1 and min(highs) < 16):
        raise InputError(
            f"{file}: its pixels run from {low:g} to {high:g}. Save all of them "
            "from 0 to 255, or from 0 to 1."
        )
    return white


def _scaled(images: Array, white: int) -> Array:
    if (images.dtype.name, white) in (("uint8", 255), ("uint16", 65535)):
        return images
    return np.stack([np.rint(image * (255 / white)).astype(np.uint8) for image in images])


def _text(array: Array | None) -> list[str]:
    values = [] if array is None else array.reshape(-1).tolist()
    return list(map(as_text, values))
