"""Sources by name: scikit-learn's digits, which ship with it, and torchvision's downloads."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fedmeadow.common.cache_folder import LOCK
from fedmeadow.common.config.data_table import DOWNLOADS
from fedmeadow.common.data.listing import Listing
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.labels import LabelForm

_DIGITS = [str(digit) for digit in range(10)]


def read_digits() -> Listing:
    """List scikit-learn's 1,797 digits of 8 pixels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * 255 / 16).astype(np.uint8)
    listing = Listing("digits", LabelForm.CLASSES, _DIGITS)
    listing.add_array("digits", images, digits.target)
    return listing


def read_download(name: str, folder: Path) -> Listing:
    """List one of torchvision's data sets, which is downloaded to `folder` if need be."""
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
    listing = Listing(name, LabelForm.CLASSES, classes)
    for split, dataset in (("train", train), ("test", test)):
        images = np.asarray(dataset.data)
        if name == "svhn":
            listing.add_array(name, images.transpose(0, 2, 3, 1), np.asarray(dataset.labels), split)
        else:
            listing.add_array(name, images, np.asarray(dataset.targets), split)
    return listing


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
