"""A temperature, a prior and a threshold, fitted to the clients' validation examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.statistics import histograms
from fedmeadow.common.tasks.statistics.questions import COUNT, LIKELIHOOD, Ask

VALIDATION = "validation"
_MOST_QUESTIONS = 40
_CLOSE_ENOUGH = 1e-4  # of loss that another step could save, over all examples
_CUTS = 63


@dataclass(frozen=True)
class Calibration:
    """Calibrated logits are `scale * logits + shifts`."""

    scale: float
    shifts: Array
    informative: bool  # False if higher logits went with rarer outcomes


def fit_calibration(ask: Ask, counts: Array, unmasked: Array) -> Calibration:
    """By Newton's method, from the model that knows only the validation `counts` of the classes."""
    classes = np.flatnonzero(unmasked)
    # As in Platt's scaling, targets short of 1 keep the scale finite when no example is missed.
    given = {"classes": classes, "smoothing": np.array(1 / (counts[classes].sum() + 1))}
    start = np.concatenate([[0.0], np.log(counts[classes] + 0.5)])
    fitted = _minimise(ask, given, start, slice(None))
    informative = bool(fitted[0] > 0)
    if not informative:  # a negative scale would reverse the model
        start[0] = max(-fitted[0], 1e-6)
        fitted = _minimise(ask, given, start, slice(1, None))
    shifts = np.zeros(len(counts))
    shifts[classes] = fitted[1:] - fitted[1:].mean()
    return Calibration(float(fitted[0]), shifts, informative)


def fit_cutoffs(ask: Ask, classes: int, labels: Sequence[int], sensitivity: float) -> list[float]:
    """For each of `labels`, the highest log odds from which that share of its examples is found."""
    edges = histograms.first_edges(classes)
    for _ in range(histograms.PASSES):
        counts = ask(COUNT, {VALIDATION: {"edges": edges}})[VALIDATION]["histograms"]
        found = np.cumsum(counts[:, 1, ::-1], axis=1)[:, ::-1]
        places = (found >= np.ceil(sensitivity * found[:, :1] - 1e-9)).sum(1) - 1
        lowest = edges[np.arange(classes), places]
        cuts = _CUTS * (np.arange(edges.shape[1]) == places[:, None])
        edges = np.stack(list(map(histograms.split, edges, cuts)))
    # A little lower, so that rounding on another machine does not lose the last example.
    return list(np.sinh(lowest[list(labels)] - 1e-5).tolist())


def _minimise(ask: Ask, given: Arrays, parameters: Array, free: slice) -> Array:
    best = parameters
    lowest = math.inf
    step = np.zeros(len(parameters))
    for _ in range(_MOST_QUESTIONS):
        sums = ask(LIKELIHOOD, {VALIDATION: given | {"parameters": best + step}})[VALIDATION]
        if sums["loss"][0] > lowest:
            step /= 2
            continue
        best = best + step
        lowest = sums["loss"][0]
        gradient = sums["gradient"][free]
        curvature = sums["curvature"][free, free]
        # The ridge pins what all shifts share, which changes no probability.
        ridge = np.diag(1e-6 * curvature.diagonal() + 1e-8)
        step[free] = -np.linalg.solve(curvature + ridge, gradient)
        if -(gradient * step[free]).sum() < _CLOSE_ENOUGH:
            return np.asarray(best + step)
    raise ArithmeticError("its fit did not converge")
