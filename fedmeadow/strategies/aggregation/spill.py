"""A round's replies on disk, for methods that need to see them all."""

import io
import tempfile
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, is_parameter


class Spill:
    """A `Cohort`. Its file has no name, so even a killed server leaves no update behind."""

    def __init__(self, model: Arrays, folder: Path | None) -> None:
        self._model = model
        sizes = (array.nbytes for array in model.values())
        self._offsets = dict(zip(model, accumulate(sizes, initial=0), strict=False))
        self._starts: dict[str, int] = {}
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (see `close`)

    @property
    def names(self) -> list[str]:
        return [name for name, array in self._model.items() if is_parameter(name, array)]

    def add(self, client: str, arrays: Arrays) -> None:
        self._starts[client] = self._file.seek(0, io.SEEK_END)
        for name, old in self._model.items():
            self._file.write(arrays[name].astype(old.dtype, copy=False).tobytes())

    def deltas(self, name: str) -> Iterator[Array]:
        """In the order of the clients' names, so the order of their replies changes nothing."""
        old = self._model[name].reshape(-1)
        for client in sorted(self._starts):
            yield np.subtract(self._read(client, name), old, dtype=np.float64)

    def returned(self, client: str) -> Arrays:
        return {k: self._read(client, k).reshape(old.shape) for k, old in self._model.items()}

    def close(self) -> None:
        self._file.close()

    def _read(self, client: str, name: str) -> Array:
        old = self._model[name]
        self._file.seek(self._starts[client] + self._offsets[name])
        return np.frombuffer(self._file.read(old.nbytes), old.dtype)
