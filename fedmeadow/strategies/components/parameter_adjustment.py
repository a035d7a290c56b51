"""FedPW's combination of updates: drop their smallest entries, amplify those they agree on."""

import math
from collections.abc import Iterable

import numpy as np

from fedmeadow.common.arrays import Array, dot
from fedmeadow.common.sums import BLOCK


def mask_rates(losses: Array, mean_rate: float, largest_rate: float) -> Array:
    """Return the share of its update that each client drops, which is less at a high loss.

    What the cap cuts off goes to nobody.
    """
    rates: Array = np.minimum(mean_rate * len(losses) / losses / (1 / losses).sum(), largest_rate)
    return rates


def smallest(values: Array, count: int) -> Array:
    """Return a mask of the `count` smallest values, in linear time. Ties go to lower indices."""
    if not count:
        return np.zeros(len(values), dtype=bool)
    limit = np.partition(values, count - 1)[count - 1]
    chosen: Array = values < limit
    chosen[np.flatnonzero(values == limit)[: count - np.count_nonzero(chosen)]] = True
    return chosen


def adjust(deltas: Iterable[Array], weights: Array, rates: Array, mean_rate: float) -> Array:
    """Return the cohort's delta of one tensor. Only one client's delta is held at a time."""
    sums: Array | None = None
    dropped_means = []
    for delta, weight, rate in zip(deltas, weights, rates, strict=True):
        sums = np.zeros((5, len(delta))) if sums is None else sums
        combined, directions, squares, kept, scratch = sums
        np.copyto(kept, delta)
        count = _share(rate, len(delta))
        if count:
            dropped = smallest(np.abs(delta, out=scratch), count)
            dropped_means.append(float(np.multiply(scratch, dropped, out=scratch).sum()) / count)
            kept *= ~dropped
        norm = math.sqrt(dot(kept, kept))
        # In blocks, which stay in the processor's cache through all of these passes.
        for at in range(0, len(kept), BLOCK):
            block = slice(at, at + BLOCK)
            part = kept[block]
            combined[block] += weight * part
            if norm:
                part /= norm
                directions[block] += part
                squares[block] += np.square(part, out=part)

    held = np.flatnonzero(squares)
    agreement = directions[held] ** 2 / squares[held]
    agreed = held[smallest(-agreement, min(_share(mean_rate, len(combined)), len(held)))]
    if dropped_means and len(agreed):
        lost = np.mean(dropped_means)
        typical = np.abs(combined[agreed]).mean()
        if lost < typical:
            combined[agreed] *= 1 + lost / typical
    return np.array(combined)  # a copy, so that the other rows are freed


def _share(rate: float, size: int) -> int:
    # The nudge keeps 0.3 * 10 from flooring to 2 when the rate came out a hair low.
    return math.floor(rate * size + 1e-9)
