"""The clients' moves away from one model, added exactly: on the server, or partly on a node."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import (
    Array,
    Arrays,
    check_arrays,
    check_forms,
    is_counter,
    is_parameter,
    nest,
    shapes_of,
    unnest,
)
from fedmeadow.common.sums import ExactSum, check_summable, magnitude

_COUNTERS = "counters/"
# No weight grows so many times past the model's largest in one round, unless training diverged.
_MOST_GROWTH = 1e4


class MoveSum:
    """Statistics are weighted by examples whatever the method, and counters take the maximum.

    If the model is one of `ours`, its arrays have known meanings, and so a known range.
    """

    def __init__(self, model: Arrays, ours: bool = False) -> None:
        self._model, self._sum = model, ExactSum()
        self.floats = {name: array for name, array in model.items() if not is_counter(array)}
        self.counters: Arrays = {}
        self._ours = ours

    def check(self, arrays: Arrays, largest_weight: float) -> None:
        """Raise ValueError for a model that cannot be added."""
        check_forms(arrays, shapes_of(self._model))
        try:
            magnitudes = check_summable(arrays, largest_weight)
        except ValueError:
            check_arrays(arrays, shapes_of(self._model))  # to say so, if the cause is NaN
            raise
        for name, array in arrays.items() if self._ours else ():
            if name.endswith("running_var") and array.min() < 0:
                raise ValueError(f"'{name}' holds a negative variance")
            size = magnitudes[name]
            if size > _MOST_GROWTH and is_parameter(name, array) and size > self._weight_limit:
                raise ValueError(f"'{name}' has grown to {size:.0e}, so its training diverged")

    @cached_property
    def _weight_limit(self) -> float:
        own = (magnitude(a) for name, a in self._model.items() if is_parameter(name, a))
        return _MOST_GROWTH * max(own, default=0)

    def add(self, arrays: Arrays, weight: float, samples: int) -> None:
        self.count(arrays)
        for name, old in self.floats.items():
            factor = weight if is_parameter(name, old) else samples
            self._sum.add_difference(name, arrays[name], old, factor)

    def count(self, arrays: Mapping[str, Array]) -> None:
        for name in self._model.keys() - self.floats.keys():
            self.counters[name] = np.maximum(self.counters.get(name, arrays[name]), arrays[name])

    def export(self) -> Arrays:
        return self._sum.words() | nest(_COUNTERS, self.counters)

    def merge(self, exported: Arrays) -> None:
        self._sum.merge(exported)
        self.count(unnest(_COUNTERS, exported))

    def means(self, weight: float, samples: int) -> tuple[Arrays, Arrays]:
        """Of the parameters and the statistics, given their total weights. It empties the sum."""
        parameters, statistics = {}, {}
        totals, self._sum = self._sum.total(), ExactSum()
        for name, total in totals.items():
            if is_parameter(name, total):
                parameters[name] = np.divide(total, weight, out=total)
            else:
                statistics[name] = np.divide(total, samples, out=total)
        return parameters, statistics
