"""The piece of the global model that one client trains."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes, shapes_of
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import HEAD
from fedmeadow.common.models.spec import ModelSpec

_ONE_CHANNEL = 1e-9  # a width at which every hidden layer keeps one channel


Indices = Mapping[str, tuple[Array, ...]]  # for each array, the entries kept on each axis


@dataclass(frozen=True)
class SubModel:
    """A narrower model, and where its entries stand in the arrays of the global model."""

    spec: ModelSpec
    indices: Indices
    prefix: str = ""  # where its family's arrays stand in the global model
    scale: float = 1.0  # of the scaler with which it is trained
    classes: Array | None = None  # if set, only these rows of the head count as held

    @classmethod
    def whole(cls, spec: ModelSpec, model: Arrays) -> "SubModel":
        """Return the sub-model that holds all of `model`."""
        return cls(spec, {k: tuple(map(np.arange, array.shape)) for k, array in model.items()})

    @property
    def features(self) -> Array:
        """The places of its features among those of its family's widest model."""
        return (self.indices.get(f"{HEAD}weight") or self.indices[f"{HEAD}inner.weight"])[-1]

    @property
    def shapes(self) -> Shapes:
        """The shape of each of its arrays."""
        return {name: tuple(map(len, kept)) for name, kept in self.indices.items()}

    def cut(self, model: Arrays) -> Arrays:
        """Return its piece of those arrays that `model` has."""
        return {
            name: np.asarray(model[self.prefix + name][np.ix_(*kept)])
            for name, kept in self.indices.items()
            if self.prefix + name in model
        }

    def fill(self, model: Arrays, arrays: Arrays) -> Arrays:
        """Return a copy of `model` in which `arrays` replace what this sub-model holds."""
        filled = dict(model)
        for name, array in arrays.items():
            place, rows = self._held(name)
            whole = model[self.prefix + name].copy()
            whole[place] = array if rows is None else array[rows]
            filled[self.prefix + name] = whole
        return filled

    def cover(self, coverage: Arrays, weight: float) -> None:
        """Add `weight` to every entry of `coverage` that this sub-model holds."""
        for name in self.indices:
            if self.prefix + name in coverage:
                coverage[self.prefix + name][self._held(name)[0]] += weight

    def _held(self, name: str) -> tuple[tuple[Array, ...], Array | None]:
        kept = self.indices[name]
        if self.classes is None or not name.startswith(HEAD):
            return np.ix_(*kept), None
        return np.ix_(self.classes, *kept[1:]), self.classes


def window(whole: ModelSpec, spec: ModelSpec, start: int) -> Indices:
    """Return the indices of `spec` in `whole`: each layer's channels from `start` on, cyclically.

    They depend only on a layer's size, so tensors that a skip connection adds share them.
    """
    sizes = _shapes(whole)
    blocks = sizes if spec == whole else _shapes(whole.variant(width=_ONE_CHANNEL))
    return {
        name: tuple(
            np.arange(size) if kept == size else (start * block + np.arange(kept)) % size
            for kept, size, block in zip(shape, sizes[name], blocks[name], strict=True)
        )
        for name, shape in _shapes(spec).items()
    }


@cache
def _shapes(spec: ModelSpec) -> Shapes:
    return shapes_of(build_model(spec).arrays())
