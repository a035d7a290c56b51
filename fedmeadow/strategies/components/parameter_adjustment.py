"""FedPW's combination of updates: drop their smallest entries, amplify those they agree on."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array, dot
from fedmeadow.common.sums import BLOCK

Map = Callable[..., Iterable[Any]]  # the built-in `map`, or that of some threads
_FEWEST_TO_SAMPLE = 8192
_SAMPLE_STEP = 61  # a prime, so that it meets every column of a matrix
_MOST_VALUES = 1 << 24  # of the clients that are masked side by side


def mask_rates(losses: Array, mean_rate: float, largest_rate: float) -> Array:
    """Return the share of its update that each client drops, which is less at a high loss.

    What the cap cuts off goes to nobody.
    """
    rates: Array = np.minimum(mean_rate * len(losses) / losses / (1 / losses).sum(), largest_rate)
    return rates


def smallest(values: Array, count: int) -> Array:
    """Return a mask of the `count` smallest values. Ties go to lower indices."""
    if not count:
        return np.zeros(len(values), dtype=bool)
    limit = _of_rank(values, count - 1)
    chosen: Array = values < limit
    chosen[np.flatnonzero(values == limit)[: count - np.count_nonzero(chosen)]] = True
    return chosen


def _of_rank(values: Array, rank: int) -> float:
    """Return the value that would stand at this index if they were sorted.

    A sample shows between which values to look. `np.partition` takes several times as long where
    many are equal, as the deltas of idle units are.
    """
    if len(values) < _FEWEST_TO_SAMPLE:
        return float(np.sort(values)[rank])
    sample = np.sort(values[::_SAMPLE_STEP])
    margin = 2 * math.isqrt(len(sample))  # four standard errors
    guess = rank // _SAMPLE_STEP
    low, high = sample.take([guess - margin, guess + margin], mode="clip")
    under = values < low
    place = rank - np.count_nonzero(under)
    near = np.flatnonzero((values <= high) ^ under)
    if not 0 <= place < len(near):
        return float(np.sort(values)[rank])
    return float(low if low == high else np.sort(values[near])[place])


def adjust(
    read: Callable[[int], Array],
    size: int,
    weights: Array,
    rates: Array,
    mean_rate: float,
    spread: Map = map,
) -> Array:
    """Return the cohort's delta of one tensor. Only a few clients' deltas are held at a time.

    Args:
        read: Returns a new array with the delta of the client in that place.
        size: The tensor's entries.
        weights: Each client's factor.
        rates: The share of its entries that each client drops.
        mean_rate: The share of all entries that are amplified.
        spread: Maps work over the clients, and over blocks of a large tensor.
    """
    spread = spread if size > BLOCK else map
    blocks = [slice(at, at + BLOCK) for at in range(0, size, BLOCK)]
    combined, directions, squares = (np.zeros(size) for _ in range(3))
    dropped_means: list[float] = []

    def add(masked: list["_Masked"], block: slice) -> None:
        # A block stays in the processor's cache through all of these passes.
        for client in masked:
            part = client.kept[block]
            combined[block] += client.weight * part
            if client.norm:
                part /= client.norm
                directions[block] += part
                squares[block] += np.square(part, out=part)

    def mask(place: int) -> _Masked:
        return _Masked(read(place), weights[place], rates[place])

    at_once = max(_MOST_VALUES // max(size, 1), 1)
    for first in range(0, len(weights), at_once):
        masked = list(spread(mask, range(first, min(first + at_once, len(weights)))))
        list(spread(partial(add, masked), blocks))
        dropped_means += [client.dropped_mean for client in masked if client.dropped]
        del masked  # before the next clients are read

    if dropped_means:
        agreed = _most_agreed(directions, squares, _share(mean_rate, size))
        _amplify(combined, agreed, float(np.mean(dropped_means)))
    return combined


class _Masked:
    """One client's delta, in which the smallest entries have been set to zero."""

    def __init__(self, delta: Array, weight: float, rate: float) -> None:
        self.kept = delta
        self.weight = weight
        self.dropped = _share(rate, len(delta))
        self.dropped_mean = 0.0
        if self.dropped:
            sizes = np.abs(delta)
            chosen = smallest(sizes, self.dropped)
            self.dropped_mean = float(np.multiply(sizes, chosen, out=sizes).sum()) / self.dropped
            delta *= ~chosen
        self.norm = math.sqrt(dot(delta, delta))


def _most_agreed(directions: Array, squares: Array, count: int) -> Array:
    """Return the places of the entries that the clients agree on most, of those that any kept."""
    with np.errstate(divide="ignore", invalid="ignore"):
        discord = np.divide(np.square(directions, out=directions), squares, out=directions)
    np.negative(discord, out=discord)
    unheld = np.flatnonzero(squares == 0)
    discord[unheld] = np.inf
    return np.flatnonzero(smallest(discord, min(count, len(squares) - len(unheld))))


def _amplify(combined: Array, agreed: Array, lost: float) -> None:
    if not len(agreed):
        return
    values = combined[agreed]
    typical = np.abs(values).mean()
    if lost < typical:
        combined[agreed] = values * (1 + lost / typical)


def _share(rate: float, size: int) -> int:
    # The nudge keeps 0.3 * 10 from flooring to 2 when the rate came out a hair low.
    return math.floor(rate * size + 1e-9)
