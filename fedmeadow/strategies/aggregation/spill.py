"""A round's replies on disk, for methods that need to see them all."""

import io
import tempfile
import threading
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout, Role, shapes_of


class Spill:
    """A `Cohort` on disk. Its file has no name, so even a killed server leaves no update behind."""

    def __init__(self, origin: Arrays, layout: Layout, folder: Path | None) -> None:
        self._origin = origin
        self._layout = layout
        self.shapes = shapes_of(origin)
        sizes = (array.nbytes for array in origin.values())
        self._offsets = dict(zip(origin, accumulate(sizes, initial=0), strict=False))
        self._starts: dict[str, int] = {}
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (see `close`)
        self._reading = threading.Lock()

    @property
    def names(self) -> list[str]:
        """The names of the trainable arrays."""
        return list(self._layout.select(self._origin, Role.TRAINABLE))

    @property
    def clients(self) -> list[str]:
        """The clients in the order of their names, so that the order of replies changes nothing."""
        return sorted(self._starts)

    def add(self, client: str, arrays: Arrays) -> None:
        """Append one client's arrays."""
        self._starts[client] = self._file.seek(0, io.SEEK_END)
        for name, old in self._origin.items():
            dense = np.ascontiguousarray(arrays[name], old.dtype)
            self._file.write(dense.reshape(-1).view(np.uint8).data)

    def deltas(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield each client's delta of a flat array's entries from `start` to `stop`."""
        old = self._origin[name].reshape(-1)[start:stop].astype(np.float64)
        for client in self.clients:
            delta = self._read(client, name, start, old.size).astype(np.float64)
            delta -= old  # faster than mixing the types
            yield delta

    def returned(self, client: str) -> Arrays:
        """Return the trainable arrays and the statistics, as one client left them."""
        floats = self._layout.select(self._origin, Role.TRAINABLE, Role.STATISTIC)
        return {k: self._read(client, k, 0, a.size).reshape(a.shape) for k, a in floats.items()}

    def close(self) -> None:
        """Close the temporary file, which deletes it."""
        self._file.close()

    def _read(self, client: str, name: str, start: int, count: int) -> Array:
        values = np.empty(count, self._origin[name].dtype)
        with self._reading:
            self._file.seek(self._starts[client] + self._offsets[name] + start * values.itemsize)
            self._file.readinto(values.view(np.uint8).data)
        return values
