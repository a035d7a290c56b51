"""What an update must satisfy before any reducer sees it, and the bound on its length."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from fedmeadow.common.arrays import (
    Arrays,
    Layout,
    Role,
    Shapes,
    check_forms,
    check_shapes,
    dot,
    shapes_of,
)
from fedmeadow.common.protocol.contribution import Contribution, Delta
from fedmeadow.common.sums import check_sizes, magnitude

# No weight grows so many times past the model's largest in one round, unless training diverged.
_MOST_GROWTH = 1e4
_LARGEST_FLOAT32 = 3.5e38


def check_training_metrics(metrics: Mapping[str, float]) -> None:
    """Raise ValueError for a number that our clients, which compute in float32, cannot have.

    An overflowed loss is left out of the mean, and not refused.
    """
    for key, value in metrics.items():
        if _LARGEST_FLOAT32 < abs(value) < math.inf:
            raise ValueError(f"it reports {key} = {value:g}")


class DeltaCheck:
    """Raises ValueError for a delta that does not fit the `expected` arrays or cannot be summed.

    If it `knows_roles`, and has not guessed them, it also knows the range of each array.
    """

    def __init__(self, expected: Arrays, layout: Layout, knows_roles: bool) -> None:
        self._expected = expected
        self._shapes = shapes_of(expected)
        self._layout = layout
        self._knows_roles = knows_roles

    def __call__(self, delta: Delta, weight: float) -> None:
        check_forms(delta.trained, self._shapes)
        ranges = {
            name: (float(array.min(initial=0)), float(array.max(initial=0)))
            for name, array in delta.trained.items()
        }
        self.of_ranges(self._shapes, ranges, weight)

    def of_ranges(
        self, shapes: Shapes, ranges: Mapping[str, tuple[float, float]], weight: float
    ) -> None:
        """Make the same check from each array's least and greatest entry."""
        check_shapes(shapes, self._shapes)
        for name, ends in ranges.items():
            if not all(map(math.isfinite, ends)):
                raise ValueError(f"'{name}' holds NaN or infinity")
        sizes = {name: max(most, -least) for name, (least, most) in ranges.items()}
        check_sizes(sizes, weight)
        if not self._knows_roles:
            return
        for name, size in sizes.items():
            role = self._layout[name]
            if role is Role.STATISTIC and name.endswith("running_var") and ranges[name][0] < 0:
                raise ValueError(f"'{name}' holds a negative variance")
            if role is Role.TRAINABLE and size > _MOST_GROWTH and size > self._weight_limit:
                raise ValueError(f"'{name}' has grown to {size:.0e}, so its training diverged")

    @cached_property
    def _weight_limit(self) -> float:
        weights = self._layout.select(self._expected, Role.TRAINABLE).values()
        return _MOST_GROWTH * max(map(magnitude, weights), default=0)


def bounded(contribution: Contribution, bound: float) -> tuple[Contribution, float]:
    """Return an update that is shortened to `bound` (Sun et al., 2019), and its norm before.

    The norm is that of the trainable arrays. BatchNorm's statistics shrink with them.
    """
    delta = contribution.delta
    vectors = (delta[name].reshape(-1) for name in delta.trainable)
    norm = math.sqrt(math.fsum(dot(vector, vector) for vector in vectors))
    if norm <= bound:
        return contribution, norm
    moving = delta.layout.select(delta.trained, Role.TRAINABLE, Role.STATISTIC)
    shorter = delta.changed({name: delta[name] * (bound / norm) for name in moving})
    return replace(contribution, delta=shorter), norm
