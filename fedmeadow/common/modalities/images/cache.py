"""The files of the image cache: decoded pixels, and records that show any damage."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.sources import StoredInputs
from fedmeadow.common.storage import write_bytes

_HEAD = b'{"crc32":"%08x","record":'
_BLOCK = 1 << 20
T = TypeVar("T", bound=BaseModel)


class Receipt(BaseModel, frozen=True):
    """What showed when a source's images were decoded. It stands beside their file, if any."""

    checksum: int = 0  # of the whole file, and quick enough to check at every start
    digest: str  # of its pixels
    too_dark: str
    notes: list[str]
    fingerprints: list[int]


class CheckedImages(StoredInputs):
    """A source's images, with what showed when each was decoded once."""

    def __init__(self, receipt: Receipt, names: Callable[[], list[str]]) -> None:
        self.digest = receipt.digest
        self.notes = receipt.notes
        self.too_dark = receipt.too_dark
        self.names = names
        self._fingerprints = np.array(receipt.fingerprints, np.int64)

    @property
    def fingerprints(self) -> Array:
        return self._fingerprints


class Decoded(CheckedImages):
    """A source's decoded images, mapped from their file.

    `renew` gives the same images again, checked and if need be rebuilt.
    """

    def __init__(
        self,
        file: Path,
        receipt: Receipt,
        renew: Callable[[], "Decoded"],
        names: Callable[[], list[str]],
    ) -> None:
        super().__init__(receipt, names)
        self._file = file
        self._renew = renew
        self._stamp = _stamp_of(file)
        if checksum_of(file) != receipt.checksum:
            raise InputError(f"{file} reads back damaged. Put the cache on another disk.")
        self._images: Array = np.load(file, mmap_mode="r")

    @property
    def images(self) -> Array:
        """The pixels as (N, size, size, channels), in the order of the source's index.

        Ask anew for each use: a mapped array follows whatever is written to its file.
        """
        if _stamp_of(self._file) != self._stamp:
            again = self._renew()
            if again.digest != self.digest:
                raise InputError(f"{self._file} changed while in use, and so did its source.")
            self._file = again._file
            self._stamp = again._stamp
            self._images = again._images
        return self._images

    def take(self, places: Array, spec: object) -> Array:
        """They were decoded for their spec already."""
        taken: Array = self.images[places]
        return taken


def write_record(file: Path, record: BaseModel) -> None:
    """Write a record as JSON, with a checksum."""
    write_bytes(file, _with_checksum(file, record.model_dump_json().encode()))


def read_record(file: Path, kind: type[T]) -> T:
    """Return such a record, or raise ValueError if it is damaged."""
    stored = file.read_bytes()
    content = stored[len(_HEAD % 0) : -1]
    if stored != _with_checksum(file, content):
        raise ValueError(f"{file} is damaged")
    return kind.model_validate_json(content)


def checksum_of(file: Path) -> int:
    """Return the CRC-32 of a file of any size."""
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _with_checksum(file: Path, content: bytes) -> bytes:
    """The file's place is part of the sum, so another source's whole record does not pass."""
    place = zlib.crc32(f"{file.parent.name}/{file.name}".encode())
    return _HEAD % zlib.crc32(content, place) + content + b"}"


def _stamp_of(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns
