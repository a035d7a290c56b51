"""A reducer that applies one rule, such as a median, to the clients' values of each entry."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.contract.views import Reducer, Reduction

_MOST_VALUES = 1 << 22  # in memory at once, whatever the cohort


class CoordinateWise(Reducer):
    """`rule` maps (clients, entries) to (entries,). Every client counts the same.

    It covers all that a client sends: weights, BatchNorm's statistics, counters, and the methods'
    statistics, whose total is the rule's value times the number of clients.
    """

    def __init__(self, rule: Callable[[Array], Array], scratch: Path | None = None) -> None:
        self.rule = rule
        self._scratch = scratch
        self._trainable: set[str] = set()
        self._spills: tuple[Spill, ...] = ()

    def add(self, contribution: Contribution) -> None:
        delta = contribution.delta
        statistics = contribution.statistics
        if not self._spills:
            self._trainable = set(delta.trainable)
            origin = {name: array for name, array in delta.origin.items() if name in delta}
            zeros = {name: np.zeros(array.shape) for name, array in statistics.items()}
            self._spills = tuple(Spill(form, Layout(), self._scratch) for form in (origin, zeros))
        for spill, arrays in zip(self._spills, (delta.trained, statistics), strict=True):
            spill.add(contribution.client, arrays)

    def result(self) -> Reduction:
        delta, squares = self._reduce(self._spills[0])
        typical, _ = self._reduce(self._spills[1])
        clients = self._spills[0].clients
        totals = {name: np.asarray(len(clients) * array) for name, array in typical.items()}
        return Reduction(delta, totals, dict(zip(clients, np.sqrt(squares).tolist(), strict=True)))

    def close(self) -> None:
        for spill in self._spills:
            spill.close()

    def _reduce(self, spill: Spill) -> tuple[Arrays, Array]:
        """Return the result, and each client's squared distance from its trainable arrays."""
        squares = np.zeros(len(spill.clients))
        chunk = max(_MOST_VALUES // len(spill.clients), 1)
        reduced = {}
        for name, shape in spill.shapes.items():
            flat = np.empty(math.prod(shape))
            for at in range(0, len(flat), chunk):
                values = np.stack(list(spill.deltas(name, at, at + chunk)))
                reduced_values = self.rule(values)
                found = np.shape(reduced_values)
                if found != values.shape[1:]:
                    raise RunError(
                        f"A CoordinateWise rule must reduce axis 0 alone. It made {found} of "
                        f"{values.shape}."
                    )
                flat[at : at + chunk] = reduced_values
                if name in self._trainable:
                    squares += np.square(values - reduced_values).sum(1)
            reduced[name] = flat.reshape(shape)
        return reduced, squares
