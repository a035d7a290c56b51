"""What a contribution must satisfy before any reducer sees it. Each check raises ValueError."""

import math
from collections.abc import Mapping
from functools import cached_property

from fedmeadow.common.arrays import Arrays, check_arrays, check_forms, shapes_of
from fedmeadow.common.layout import Layout, Role
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.sums import check_summable, magnitude

# No weight grows so many times past the model's largest in one round, unless training diverged.
_MOST_GROWTH = 1e4
_LARGEST_FLOAT32 = 3.5e38


def check_training_metrics(metrics: Mapping[str, float]) -> None:
    """Our clients compute in float32. An overflowed loss is left out of the mean, not refused."""
    for key, value in metrics.items():
        if _LARGEST_FLOAT32 < abs(value) < math.inf:
            raise ValueError(f"it reports {key} = {value:g}")


class DeltaCheck:
    """If the clients are `ours`, their arrays have known meanings, and so a known range."""

    def __init__(self, expected: Arrays, layout: Layout, ours: bool) -> None:
        self._expected, self._shapes = expected, shapes_of(expected)
        self._layout, self._ours = layout, ours

    def __call__(self, contribution: Contribution) -> None:
        arrays = contribution.delta.trained
        check_forms(arrays, self._shapes)
        try:
            magnitudes = check_summable(arrays, max(contribution.weight, contribution.samples))
        except ValueError:
            check_arrays(arrays, self._shapes)  # to say so, if the cause is NaN
            raise
        for name, array in arrays.items() if self._ours else ():
            role, size = self._layout[name], magnitudes[name]
            if role is Role.STATISTIC and name.endswith("running_var") and array.min() < 0:
                raise ValueError(f"'{name}' holds a negative variance")
            if role is Role.TRAINABLE and size > _MOST_GROWTH and size > self._weight_limit:
                raise ValueError(f"'{name}' has grown to {size:.0e}, so its training diverged")

    @cached_property
    def _weight_limit(self) -> float:
        weights = self._layout.select(self._expected, Role.TRAINABLE).values()
        return _MOST_GROWTH * max(map(magnitude, weights), default=0)
