"""What an update must satisfy before any reducer sees it, the bound on its length, and outliers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any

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
UPDATES_LOG = "updates"  # the key of `describe_updates` in a round's line of metrics
_FAR = 2.0  # times the median client's distance
_FEWEST = 3  # of two, neither is the odd one


def check_training_metrics(metrics: Mapping[str, float]) -> None:
    """Raise ValueError for a number that our clients, which compute in float32, cannot have.

    An overflowed loss is left out of the mean, and not refused.
    """
    for key, value in metrics.items():
        if _LARGEST_FLOAT32 < abs(value) < math.inf:
            raise ValueError(f"it reports {key} = {value:g}")


@dataclass
class DeltaCheck:
    """Raises ValueError for a delta that does not fit the `expected` arrays or cannot be summed.

    If it `knows_roles`, and has not guessed them, it also knows the range of each array.
    """

    expected: Arrays
    layout: Layout
    knows_roles: bool

    def __call__(self, delta: Delta, weight: float) -> None:
        shapes = shapes_of(self.expected)
        check_forms(delta.trained, shapes)
        ranges = {
            name: (float(array.min(initial=0)), float(array.max(initial=0)))
            for name, array in delta.trained.items()
        }
        self.of_ranges(shapes, ranges, weight)

    def of_ranges(
        self, shapes: Shapes, ranges: Mapping[str, tuple[float, float]], weight: float
    ) -> None:
        """Make the same check from each array's least and greatest entry."""
        check_shapes(shapes, shapes_of(self.expected))
        for name, ends in ranges.items():
            if not all(map(math.isfinite, ends)):
                raise ValueError(f"'{name}' holds NaN or infinity")
        sizes = {name: max(most, -least) for name, (least, most) in ranges.items()}
        check_sizes(sizes, weight)
        if not self.knows_roles:
            return
        for name, size in sizes.items():
            role = self.layout[name]
            if role is Role.STATISTIC and name.endswith("running_var") and ranges[name][0] < 0:
                raise ValueError(f"'{name}' holds a negative variance")
            if role is Role.TRAINABLE and size > _MOST_GROWTH and size > self._weight_limit:
                raise ValueError(f"'{name}' has grown to {size:.0e}, so its training diverged")

    @cached_property
    def _weight_limit(self) -> float:
        weights = self.layout.select(self.expected, Role.TRAINABLE).values()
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


def describe_updates(
    distances: Mapping[str, float], norms: Mapping[str, float], bound: float
) -> dict[str, Any]:
    """Return a round's log of its updates' lengths.

    The `distances` are from a robust rule's result. Without such a rule, the `norms` serve.
    """
    log: dict[str, Any] = {}
    if norms:
        log["median_norm"] = median(norms.values())
        log["shortened"] = sum(norm > bound for norm in norms.values())
    spans = dict(sorted((distances or norms).items()))
    usual = median(spans.values()) if len(spans) >= _FEWEST else 0
    if usual > 0:
        log["far"] = {name: span / usual for name, span in spans.items() if span > _FAR * usual}
    return log
