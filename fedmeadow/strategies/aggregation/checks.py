"""What a contribution must satisfy before any reducer sees it. Each check raises ValueError."""

import math
from collections.abc import Mapping
from functools import cached_property

from fedmeadow.common.arrays import (
    Arrays,
    Layout,
    Role,
    Shapes,
    check_forms,
    check_shapes,
    shapes_of,
)
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.sums import check_sizes, magnitude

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
        self._expected = expected
        self._shapes = shapes_of(expected)
        self._layout = layout
        self._ours = ours

    def __call__(self, contribution: Contribution) -> None:
        arrays = contribution.delta.trained
        check_forms(arrays, self._shapes)
        ranges = {k: (float(a.min(initial=0)), float(a.max(initial=0))) for k, a in arrays.items()}
        self.of_ranges(self._shapes, ranges, max(contribution.weight, contribution.samples))

    def of_ranges(
        self, shapes: Shapes, ranges: Mapping[str, tuple[float, float]], weight: float
    ) -> None:
        """From each array's least and greatest entry."""
        check_shapes(shapes, self._shapes)
        for name, ends in ranges.items():
            if not all(map(math.isfinite, ends)):
                raise ValueError(f"'{name}' holds NaN or infinity")
        sizes = {name: max(most, -least) for name, (least, most) in ranges.items()}
        check_sizes(sizes, weight)
        for name, size in sizes.items() if self._ours else ():
            role = self._layout[name]
            if role is Role.STATISTIC and name.endswith("running_var") and ranges[name][0] < 0:
                raise ValueError(f"'{name}' holds a negative variance")
            if role is Role.TRAINABLE and size > _MOST_GROWTH and size > self._weight_limit:
                raise ValueError(f"'{name}' has grown to {size:.0e}, so its training diverged")

    @cached_property
    def _weight_limit(self) -> float:
        weights = self._layout.select(self._expected, Role.TRAINABLE).values()
        return _MOST_GROWTH * max(map(magnitude, weights), default=0)
