"""A round's replies, for methods that need to see them all. What memory cannot hold is on disk."""

import io
import tempfile
import threading
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout, Role, dot, shapes_of

MOST_IN_MEMORY = 128 << 20  # bytes


class Spill:
    """A `Cohort`. Its file has no name, so even a killed server leaves no update behind."""

    def __init__(self, origin: Arrays, layout: Layout, folder: Path | None) -> None:
        self._origin = {name: np.ravel(array) for name, array in origin.items()}
        self._layout = layout
        self._folder = folder
        self.shapes = shapes_of(origin)
        *offsets, self._size = accumulate((array.nbytes for array in origin.values()), initial=0)
        self._offsets = dict(zip(origin, offsets, strict=True))
        self._held: dict[str, Arrays] = {}
        self._starts: dict[str, int] = {}  # of the other clients, in the file
        self._squares: dict[str, list[float]] = {}  # of those too
        self._file: io.BufferedRandom | None = None
        self._reading = threading.Lock()

    @property
    def names(self) -> list[str]:
        """The names of the trainable arrays."""
        return list(self._layout.select(self._origin, Role.TRAINABLE))

    @property
    def clients(self) -> list[str]:
        """The clients in the order of their names, so that the order of replies changes nothing."""
        return sorted([*self._held, *self._starts])

    def add(self, client: str, arrays: Arrays) -> None:
        """Keep one client's arrays. Those that are read-only need no copy."""
        flat = {
            name: np.ravel(arrays[name]).astype(old.dtype, copy=arrays[name].flags.writeable)
            for name, old in self._origin.items()
        }
        if (len(self._held) + 1) * self._size <= MOST_IN_MEMORY:
            self._held[client] = flat
            return
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._starts[client] = self._file.seek(0, io.SEEK_END)
        for values in flat.values():
            self._file.write(values.view(np.uint8).data)
        self._squares[client] = self._squares_of(flat)  # now, which spares a pass over the file

    def deltas(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield each client's delta of a flat array's entries from `start` to `stop`."""
        old = self._origin[name][start:stop].astype(np.float64)
        for client in self.clients:
            yield _difference(self._read(client, name, start, old.size), old)

    def delta(self, client: str, name: str) -> Array:
        """Return one client's delta of a flat array."""
        old = self._origin[name]
        return _difference(self._read(client, name, 0, old.size), old)

    def squares(self, client: str) -> list[float]:
        """Return the squared norm of one client's delta, for each trainable array."""
        if client in self._squares:
            return self._squares[client]
        return self._squares_of(self._held[client])

    def returned(self, client: str) -> Arrays:
        """Return the trainable arrays and the statistics, as one client left them."""
        floats = self._layout.select(self._origin, Role.TRAINABLE, Role.STATISTIC)
        return {
            name: self._read(client, name, 0, old.size).reshape(self.shapes[name]).copy()
            for name, old in floats.items()
        }

    def close(self) -> None:
        """Free the arrays, and close the temporary file, which deletes it."""
        self._held.clear()
        if self._file:
            self._file.close()

    def _squares_of(self, flat: Arrays) -> list[float]:
        deltas = (_difference(flat[name], self._origin[name]) for name in self.names)
        return [dot(delta, delta) for delta in deltas]

    def _read(self, client: str, name: str, start: int, count: int) -> Array:
        if client in self._held:
            return self._held[client][name][start : start + count]
        assert self._file is not None
        values = np.empty(count, self._origin[name].dtype)
        with self._reading:
            self._file.seek(self._starts[client] + self._offsets[name] + start * values.itemsize)
            self._file.readinto(values.view(np.uint8).data)
        return values


def _difference(new: Array, old: Array) -> Array:
    delta = new.astype(np.float64)
    delta -= old.astype(np.float64, copy=False)  # faster than mixing the types
    return delta
