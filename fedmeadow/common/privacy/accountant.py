"""From noise to epsilon and back, through dp-accounting's privacy loss distributions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from fedmeadow.common.errors import import_extra

_GRID = 5e-4  # of epsilon. Losses are rounded pessimistically, so a coarse grid only costs noise.
_TOLERANCE = 1e-4  # of a noise multiplier


@dataclass(frozen=True)
class Gaussian:
    """`steps` noisy sums. Each covers any one unit with the secret, independent chance `rate`."""

    noise_multiplier: float  # the noise's standard deviation, over the most that one unit adds
    steps: int = 1
    rate: float = 1.0

    def repeated(self, times: int) -> "Gaussian":
        """Return the mechanism that runs this one so many `times`."""
        return Gaussian(self.noise_multiplier, self.steps * times, self.rate)


def epsilon_of(mechanisms: Iterable[Gaussian], delta: float) -> float:
    """Return the epsilon of all the mechanisms together."""
    used = tuple(gaussian for gaussian in mechanisms if gaussian.steps)
    return _epsilon(used, delta) if used else 0.0


@lru_cache(1024)  # clients of about one size ask the same
def _epsilon(used: tuple[Gaussian, ...], delta: float) -> float:
    library = accounting_library()
    # Without sampling they are exactly one Gaussian, and sampling can only help.
    merged = sum(gaussian.steps / gaussian.noise_multiplier**2 for gaussian in used) ** -0.5
    unsampled = float(library.get_epsilon_gaussian(merged, delta))
    if all(gaussian.rate == 1 for gaussian in used):
        return unsampled
    epsilon = unsampled
    while epsilon:
        accountant = library.pld.PLDAccountant(value_discretization_interval=_GRID * epsilon)
        for gaussian in used:
            event = library.GaussianDpEvent(gaussian.noise_multiplier)
            accountant.compose(library.PoissonSampledDpEvent(gaussian.rate, event), gaussian.steps)
        coarse = epsilon
        epsilon = min(float(accountant.get_epsilon(delta)), epsilon)
        if epsilon > coarse / 2:  # the grid was fine enough for the result
            break
    return epsilon


@cache
def single_noise_multiplier(epsilon: float, delta: float) -> float:
    """Return the noise multiplier of one sum that spends the whole budget."""
    return float(accounting_library().get_sigma_gaussian(epsilon, delta)) * (1 + _TOLERANCE)


@cache
def noise_multiplier(
    epsilon: float, delta: float, steps: int, rate: float, beside: Gaussian | None = None
) -> float:
    """Return the least noise with which these steps, and those `beside`, stay in the budget."""
    others = [beside] if beside else []
    left = single_noise_multiplier(epsilon, delta) ** -2
    left -= sum(other.steps / other.noise_multiplier**2 for other in others)
    enough = math.sqrt(steps / left)
    if rate == 1:
        return enough

    @cache
    def excess(log_noise: float) -> float:
        spent = epsilon_of([*others, Gaussian(math.exp(log_noise), steps, rate)], delta)
        return math.log(max(spent / epsilon, _TOLERANCE))

    # Sampling saves at most a factor of `rate`, and much less where the noise is small.
    high = math.log(enough)
    low = min(math.log(max(enough * rate, 1.0)), high)
    while excess(low) < 0:
        high = low
        low -= 0.5
    from scipy.optimize import brentq

    found = float(brentq(excess, low, high, xtol=_TOLERANCE))
    while excess(found) > 0:
        found += _TOLERANCE
    return math.exp(found)


def accounting_library() -> Any:
    """Return the module dp_accounting, or say that its extra is missing."""
    return import_extra("dp_accounting", "privacy", "privacy.epsilon")
