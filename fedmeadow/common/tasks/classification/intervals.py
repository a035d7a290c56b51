"""95 % intervals from the scores' variances over groups."""

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.classification.estimates import (
    AUPRC,
    AUROC,
    AVERAGED,
    BALANCED,
    BRIER,
    ECE,
    LARGEST,
    SENSITIVITY,
    Estimates,
)
from fedmeadow.common.tasks.scoring import NORMAL, student


def with_intervals(estimates: Estimates, spread: Arrays) -> Array:
    """Return `estimates.values` with a last axis: the score, its lower and its upper end."""
    values = estimates.values
    total = max(estimates.total, 1)
    groups = spread["groups"]
    variances = spread["squares"] / total**2
    behind = np.full(values.shape, groups[-1, 0], float)  # the groups that each score rests on
    behind[:-1, SENSITIVITY:] = groups[:-1]
    behind[:-1, [AUROC, AUPRC]] = groups[:-1, :2].min(1, keepdims=True)
    # Wilson's interval is for a share, and only a Brier score that is summed over classes is none.
    ranges = np.ones(values.shape)
    ranges[-1, BRIER] = min(estimates.classes * estimates.brier_weight, LARGEST[BRIER])
    low, high = _wilson(values / ranges, variances / ranges**2, behind.clip(1))
    table = np.stack([values, low * ranges, high * ranges], 2)

    # A score with no misses has no variance, but its interval has a width, which a mean must keep.
    means = {
        key: (np.flatnonzero(np.isfinite(values[:-1, key])), np.array([key])) for key in AVERAGED
    }
    for mean, parts in ({BALANCED: estimates.balanced_over} | means).items():
        if np.isfinite(values[-1, mean]):
            terms = table[np.ix_(*parts)].reshape(-1, 3)
            apart = variances[np.ix_(*parts)].sum() / len(terms) ** 2
            dependence = variances[-1, mean] / apart if apart else 1.0
            reach = np.sqrt(((terms[:, 1:] - terms[:, :1]) ** 2).sum(0))
            table[-1, mean, 1:] = values[-1, mean] + reach * [-1, 1] * dependence**0.5 / len(terms)

    # Noise in a bin adds to the calibration error whatever its sign, so the estimate is too high.
    noise = np.sqrt(spread["gap-squares"]) / total
    hidden = np.exp(-((estimates.gaps / noise.clip(1e-12)) ** 2) / 2)
    excess = (0.8 * noise * hidden).sum(1)
    reach = NORMAL * np.sqrt(variances[:, ECE])
    if estimates.decision.multi_label:
        excess[-1] = excess[:-1].mean()
    table[:, ECE, 1:] = values[:, ECE, None] + np.stack([-reach - excess, reach], 1)
    if estimates.headline is not None:
        table[-1, AUROC:] = table[estimates.headline, AUROC:]
    return np.asarray(table.clip(0, LARGEST[:, None]))


def _wilson(values: Array, variances: Array, groups: Array) -> tuple[Array, Array]:
    """Return Wilson's interval, for as many independent examples as would give this variance."""
    freedom = (groups - 1).clip(1)
    binomial = values * (1 - values)
    measured = (variances > 1e-20) & (binomial > 1e-12)
    with np.errstate(divide="ignore", invalid="ignore"):
        size = np.where(measured, binomial / variances * freedom / (freedom + 1), groups)
        square = np.where(measured, student(freedom), NORMAL) ** 2 / size
        reach = np.sqrt(square * binomial.clip(0) + square**2 / 4)
    low, high = ((values + square / 2 + sign * reach) / (1 + square) for sign in (-1, 1))
    return np.minimum(low, values), np.maximum(high, values)
