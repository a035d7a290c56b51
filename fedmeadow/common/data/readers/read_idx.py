"""IDX folders, as MNIST and Fashion-MNIST are distributed, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.source import (
    Source,
    Split,
    array_split,
    listed_classes,
    name_numbered_classes,
)
from fedmeadow.common.errors import InputError

IDX_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?$", re.IGNORECASE)
LARGEST_FILE = 1 << 32


def read_idx(root: Path, files: list[Path]) -> Source:
    found: dict[tuple[bool, str], Path] = {}
    for file in files:
        match = IDX_NAME.search(file.name)
        if match:
            first = found.setdefault((match[1].lower() == "train", match[2].lower()), file)
            if file not in (first, first.with_name(first.name + ".gz")):
                raise InputError(f"{root} holds more than one IDX set: {first} and {file}.")
    train = _split(root, found, train=True)
    test = _split(root, found, train=False) if any(not key[0] for key in found) else None
    labels = [split.labels for split in (train, test) if split]
    names, notes = listed_classes(root)
    return Source(name_numbered_classes(root, labels, names), train, test, tuple(notes))


def _split(root: Path, found: dict[tuple[bool, str], Path], train: bool) -> Split:
    for kind, rank in (("images", 3), ("labels", 1)):
        if (train, kind) not in found:
            raise InputError(f"{root} lacks {'train' if train else 't10k'}-{kind}-idx{rank}-ubyte.")
    images = found[train, "images"]
    labels = found[train, "labels"]
    return array_split(str(images), _parse(images, 3), _parse(labels, 1))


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
