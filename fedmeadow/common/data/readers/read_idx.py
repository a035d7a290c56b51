"""IDX folders, as MNIST and Fashion-MNIST are distributed, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.folders import listed_classes
from fedmeadow.common.data.listing import Listing
from fedmeadow.common.data.reading import USUAL, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.labels import LabelForm

IDX_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?$", re.IGNORECASE)
LARGEST_FILE = 1 << 32


def read_idx(root: Path, files: list[Path], reading: Reading = USUAL) -> Listing:
    """List the training images among `files`, and the test images if there are any."""
    found: dict[str, dict[str, Path]] = {"train": {}}  # by split, and "images" or "labels"
    for file in files:
        match = IDX_NAME.search(file.name)
        if match:
            split = "train" if match[1].lower() == "train" else "test"
            first = found.setdefault(split, {}).setdefault(match[2].lower(), file)
            if file not in (first, first.with_name(first.name + ".gz")):
                raise InputError(f"{root} holds more than one IDX set: {first} and {file}.")
    listing = Listing(root, LabelForm.CLASSES)
    for split, pair in found.items():
        for kind, rank in (("images", 3), ("labels", 1)):
            if kind not in pair:
                prefix = split.replace("test", "t10k")
                raise InputError(f"{root} lacks {prefix}-{kind}-idx{rank}-ubyte.")
        labels = _parse(pair["labels"], 1)
        listing.add_array(str(pair["images"]), _parse(pair["images"], 3), labels, split)
    listing.label_names = listed_classes(root, reading.data, listing.notices)
    return listing


def _parse(path: Path, rank: int) -> Array:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"  # browsers unzip and keep the name
        with gzip.open(path) if zipped else path.open("rb") as file:
            if file.read(4) != bytes([0, 0, 8, rank]):
                raise ValueError(f"it is not an IDX file of bytes in {rank} dimensions")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape)
            if size > LARGEST_FILE:
                raise ValueError("it is larger than the limit of 4 GiB")
            content = file.read(size + 1)
            if len(content) != size:
                raise ValueError(f"its header promises {size:,} bytes, which it does not hold")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    return np.frombuffer(content, np.uint8).reshape(shape)
