"""NumPy's .npz, with the array names of Keras, MedMNIST and the like."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.folders import listed_classes
from fedmeadow.common.data.listing import Listing
from fedmeadow.common.data.reading import NONE, USUAL, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.cells import as_text
from fedmeadow.common.names.column_roles import TEST, VALIDATION, heading_key
from fedmeadow.common.text import some

LARGEST_NPZ = 4 << 30
_USUAL_NAMES = {
    "image": ("images", "image", "x", "data"),
    "label": ("labels", "label", "y", "targets", "target"),
    "site": ("sites", "site"),
    "group": ("groups", "group"),
    "classes": ("classes", "classnames"),
}


class _Split(NamedTuple):
    name: str  # as in the names of its arrays
    images: Array
    labels: Array


def read_npz(file: Path, reading: Reading = USUAL) -> Listing:
    """List the images and labels of an .npz file, in the splits that their names give."""
    archive = _Archive(file, reading)
    listing = Listing(file)
    train = archive.take_split("train", "")
    if not train:
        raise InputError(
            f"{file} has no array 'images', 'x' or 'x_train'. It has: {some(archive.arrays)}."
        )
    test = archive.take_split(*TEST)
    splits = {"train": train, "test": test} if test else {"train": train}
    if test and test.labels.shape[1:] != train.labels.shape[1:]:
        raise InputError(f"{file}: its splits have different numbers of labels an image.")
    stored_names = _text(archive.take("classes", ""))
    listing.label_names = stored_names or listed_classes(file.parent, reading.data, listing.notices)
    white = _white(file, [split.images for split in splits.values()])
    try:
        validation = archive.take_split(*VALIDATION)
        if validation:
            if _white(file, [train.images, validation.images]) != white:
                raise InputError(f"{file}: its splits have different scales.")
            if validation.labels.shape != (len(validation.images), *train.labels.shape[1:]):
                raise InputError(f"{file}: its labels have the shape {validation.labels.shape}.")
            splits["val"] = validation
    except InputError as error:
        listing.notices.note(f"The validation split is left out. {error}")
    for split, (name, images, labels) in splits.items():
        sites, groups = (_text(archive.take(meaning, name)) for meaning in ("site", "group"))
        listing.add_array(str(file), _scaled(images, white), labels, split, sites, groups)
    if archive.arrays:
        listing.notices.note(f"Arrays of {file} that are not used: {some(archive.arrays)}.")
    return listing


class _Archive:
    """The arrays of a file that have not been taken yet."""

    def __init__(self, file: Path, reading: Reading) -> None:
        self.arrays = _load(file)
        self._file = file
        self._by_key = {heading_key(name): name for name in self.arrays}
        self._names: dict[str, tuple[str, ...]] = dict(_USUAL_NAMES)
        for meaning in ("image", "label", "site", "group"):
            key = heading_key(reading.column(meaning))
            if key:
                self._names[meaning] = () if key == NONE else (key,)
            is_there = {key, f"train{key}", f"{key}train"} & self._by_key.keys()
            if key not in ("", NONE) and not is_there:
                raise InputError(
                    f"{file} has no array '{reading.column(meaning)}'. It has: {some(self.arrays)}."
                )
        if reading.finding_columns:
            raise InputError(f"data.label-column: {file} has its findings in one array. Name that.")
        if reading.column("split"):
            raise InputError(
                f"data.split-column: {file} has its splits in the names of its arrays."
            )

    def take(self, meaning: str, split: str) -> Array | None:
        """Return a split's images, labels, sites or groups, if there are any."""
        for name in self._names[meaning]:
            for key in (split + name, name + split):
                if key in self._by_key:
                    return self.arrays.pop(self._by_key.pop(key))
        return None

    def take_split(self, *names: str) -> _Split | None:
        """Return the first of these splits that has images."""
        for name in names:
            images = self.take("image", name)
            if images is None:
                continue
            labels = self.take("label", name)
            if labels is not None and labels.ndim and labels.size == len(labels):
                labels = labels.reshape(-1)
            elif labels is None or labels.ndim != 2 or not labels.size:
                raise InputError(f"{self._file} needs one label an image, as in 'y' or 'y_{name}'.")
            return _Split(name, _channels_last(self._file, images), labels)
        return None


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
