"""A source's decoded images, mapped from their file in the cache."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.cached.records import checksum_of
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.sources import StoredInputs


class Decoded(StoredInputs):
    """`renew` gives the same source again, checked and if need be rebuilt."""

    def __init__(
        self,
        file: Path,
        checksum: int,
        digest: str,
        notes: list[str],
        renew: Callable[[], "Decoded"],
        fingerprints: list[int],
    ) -> None:
        self._fingerprints = np.array(fingerprints, np.int64)
        self.digest = digest
        self.notes = notes
        self._file = file
        self._renew = renew
        self._stamp = _stamp_of(file)
        if checksum_of(file) != checksum:
            raise InputError(f"{file} reads back damaged. Put the cache on another disk.")
        self._images: Array = np.load(file, mmap_mode="r")

    @property
    def fingerprints(self) -> Array:
        return self._fingerprints

    @property
    def images(self) -> Array:
        """(N, size, size, channels), in the order of the source's index.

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


def _stamp_of(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns
