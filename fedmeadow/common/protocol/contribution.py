"""What one client adds to a round."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout, Role

TOGETHER = ""  # in place of a client's name: all clients of a secure sum


@dataclass(frozen=True, eq=False)
class Delta(Mapping[str, Array]):
    """How far each array moved. Reading one gives float64, or int64 for a counter.

    It is held and sent as the trained arrays, since the other side has the origin. That loses no
    bit, and takes half the bytes of the difference.
    """

    trained: Arrays
    origin: Arrays  # the model that the client received
    layout: Layout

    def __getitem__(self, name: str) -> Array:
        kind = np.int64 if self.layout[name] is Role.COUNTER else np.float64
        return np.asarray(self.trained[name].astype(kind) - self.origin[name].astype(kind))

    def __iter__(self) -> Iterator[str]:
        return iter(self.trained)

    def __len__(self) -> int:
        return len(self.trained)

    def __contains__(self, name: object) -> bool:
        return name in self.trained

    @property
    def trainable(self) -> list[str]:
        """The names of the arrays that methods may weight, mask and step."""
        return list(self.layout.select(self.trained, Role.TRAINABLE))

    def changed(self, deltas: Mapping[str, Array]) -> Self:
        """Return a delta in which these arrays move as given, to the precision of the model."""
        return replace(self, trained=self.trained | moved(self.origin, deltas))


def moved(model: Arrays, deltas: Mapping[str, Array]) -> Arrays:
    """Return those arrays of `model` that `deltas` names, each moved by its delta."""
    arrays = {}
    for name, delta in deltas.items():
        old = model[name]
        step = delta if old.dtype.kind == "f" else np.rint(delta).astype(np.int64)
        # Rounded as it is added, so that no second array of the delta's size is made.
        arrays[name] = np.add(old, step, out=np.empty(old.shape, old.dtype), casting="unsafe")
    return arrays


@dataclass(frozen=True)
class Contribution:
    """One client's part in a round: its delta, its weight, and what its methods report."""

    client: str
    # Of every array that is neither frozen nor withheld, so of BatchNorm's statistics too.
    delta: Delta
    samples: float  # its training examples, or the metric that `weighted_by_key` names
    weight: float  # its samples, until the server has asked the methods' `weight`
    statistics: Arrays = field(default_factory=dict)  # that add up, named METHOD/NAME
    metrics: dict[str, float] = field(default_factory=dict)
