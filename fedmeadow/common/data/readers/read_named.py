"""Sources by name: scikit-learn's digits, which ship with it, and torchvision's downloads."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fedmeadow.common.cache_folder import LOCK
from fedmeadow.common.config.data_table import DOWNLOADS
from fedmeadow.common.data.source import Source, Split, array_split
from fedmeadow.common.errors import InputError

_DIGITS = [str(digit) for digit in range(10)]


def read_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * 255 / 16).astype(np.uint8)
    return Source(_DIGITS, array_split("digits", images, digits.target))


def read_download(name: str, folder: Path) -> Source:
    from torchvision import datasets

    def fetch(train: bool) -> Any:
        which = {"split": "train" if train else "test"} if name == "svhn" else {"train": train}
        return getattr(datasets, DOWNLOADS[name])(str(folder), download=True, **which)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK), redirect_stdout(sys.stderr):
            _discard_unchecked(folder)
            train = fetch(True)
            test = fetch(False)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download '{name}' to {folder}: {error}. Check the connection, or set "
            "data.source to a copy on disk."
        ) from None
    classes = _DIGITS if name in ("mnist", "svhn", "usps") else list(train.classes)
    return Source(classes, _split(name, train), _split(name, test))


def _discard_unchecked(folder: Path) -> None:
    """Have torchvision check MNIST and USPS too, as it checks CIFAR and SVHN at each use."""
    from torchvision.datasets.usps import USPS
    from torchvision.datasets.utils import check_integrity

    for _, name, md5 in USPS.split_list.values():
        if not check_integrity(folder / name, md5):
            (folder / name).unlink(missing_ok=True)
    # MNIST has checksums only for its archives, which are checked when they are unpacked again.
    for archive in folder.rglob("*-ubyte.gz"):
        archive.with_suffix("").unlink(missing_ok=True)


def _split(name: str, dataset: Any) -> Split:
    images = np.asarray(dataset.data)
    if name == "svhn":
        return array_split(name, images.transpose(0, 2, 3, 1), np.asarray(dataset.labels))
    return array_split(name, images, np.asarray(dataset.targets))
