"""Whether two sets of numbers differ as units do, and not as the patients of two places do."""

import math
from dataclasses import dataclass

_SMALL_FACTOR = 1.8  # that of pounds to kilograms, less what lighter patients take off it
_LARGE_FACTOR = 5.0  # beyond what sicker patients do to a skewed laboratory value
_ERRORS = 2.0  # standard errors that are put down to chance
_MOST_SKEW = 4.0  # deviations to a mean; beyond that, the mean says nothing of the size


@dataclass(frozen=True)
class Scale:
    """The mean and the deviation of `count` numbers."""

    mean: float
    deviation: float
    count: float = math.inf

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.deviation:.2g}"

    @property
    def is_constant(self) -> bool:
        """Whether the numbers are all the same, but for rounding."""
        return self.deviation <= 1e-7 * abs(self.mean)

    @property
    def size(self) -> float:
        """The root of the numbers' mean square."""
        return math.hypot(self.mean, self.deviation)

    def is_of_another_size(self, other: "Scale") -> bool:
        """Say whether one is many times the other, which may be a unit or may be skew."""
        small, large = sorted((self.size, other.size))
        return large > _LARGE_FACTOR * small > 0

    def is_apart_from(self, other: "Scale", deviations: float) -> bool:
        """Say whether the means are more than so many deviations apart, beyond chance."""
        spread = math.hypot(self.deviation, other.deviation) / math.sqrt(2)
        return abs(self.mean - other.mean) - _ERRORS * self._error(other) > deviations * spread

    def is_multiple_of(self, other: "Scale") -> bool:
        """Say whether one is the other times a factor, which scales mean and deviation alike."""
        small, large = sorted((self, other), key=lambda scale: scale.deviation)
        by_deviation = large.deviation / small.deviation
        chance = _ERRORS * math.sqrt(1 / small.count + 1 / large.count)
        skews = [scale.deviation / max(abs(scale.mean), 1e-300) for scale in (small, large)]
        # A few rows of a skewed column can be much smaller or larger than the rest.
        plain_factor = _LARGE_FACTOR * math.exp(chance * min(max(skews), _MOST_SKEW))
        if min(skews) > _MOST_SKEW / 2:
            return by_deviation > plain_factor
        by_mean = large.mean / small.mean if small.mean else 0.0
        if by_mean < _SMALL_FACTOR:
            return False
        mismatch = max(by_mean / by_deviation, by_deviation / by_mean)
        if min(by_mean, by_deviation) > plain_factor:
            return mismatch < 3
        is_clear = abs(large.mean - small.mean) - self._error(other) > 1.5 * large.deviation
        return is_clear and mismatch < 1.4 * math.exp(chance / math.sqrt(2))

    def conversion_to(self, other: "Scale") -> dict[str, float]:
        """Return an estimate of the `factor` and the `offset` that turn these into the other."""
        factor = other.deviation / self.deviation
        by_mean = other.mean / self.mean if self.mean else 0.0
        is_skewed = self.deviation > abs(self.mean) / 2
        doubt = 3 if is_skewed else 1.25
        if 1 / doubt < by_mean / factor < doubt:
            return {"factor": _rounded(by_mean)}
        if 1 / 1.25 < factor < 1.25:
            return {"offset": _rounded(other.mean - self.mean)}
        factor = _rounded(factor)
        return {"factor": factor, "offset": _rounded(other.mean - factor * self.mean)}

    def _error(self, other: "Scale") -> float:
        """Return the standard error of the difference between the means."""
        return math.sqrt(self.deviation**2 / self.count + other.deviation**2 / other.count)


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")
