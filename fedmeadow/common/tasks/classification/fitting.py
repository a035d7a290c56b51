"""A temperature, a prior and a threshold, fitted to the clients' validation examples."""

import math
from collections.abc import Sequence

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.classification import histograms
from fedmeadow.common.tasks.classification.counts import COUNT
from fedmeadow.common.tasks.decision import Calibration
from fedmeadow.common.tasks.scoring import VALIDATION, Ask, Outputs

LIKELIHOOD = "likelihood"  # the question for the loss and its derivatives
_MOST_QUESTIONS = 40
_CLOSE_ENOUGH = 1e-4  # of loss that another step could save, over all examples
_CUTS = 63


def fit_calibration(ask: Ask, counts: Array, unmasked: Array) -> tuple[Calibration, bool]:
    """Return the calibration, and whether higher logits went with likelier outcomes.

    Newton's method starts from the model that knows only the validation `counts` of the classes.
    """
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
    return Calibration(float(fitted[0]), shifts), informative


def fit_cutoffs(ask: Ask, classes: int, labels: Sequence[int], sensitivity: float) -> list[float]:
    """Return the highest log odds from which that share of each label's examples is found."""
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


def likelihood(outputs: Outputs, given: Arrays) -> Arrays:
    """Return the summed loss of `scale * logits + shifts`, with its derivatives."""
    parameters = given["parameters"]  # the scale, then a shift for each class that is not masked
    classes = given["classes"]
    smoothing = float(given["smoothing"])
    usable = np.isin(outputs.labels, classes)
    logits = outputs.logits[usable][:, classes].astype(np.float64)
    logits -= logits.mean(1, keepdims=True)
    targets = (outputs.labels[usable, None] == classes) * (1 - smoothing) + smoothing / len(classes)
    logs = parameters[0] * logits + parameters[1:]
    logs -= np.logaddexp.reduce(logs, axis=1, keepdims=True)
    chances = np.exp(logs)
    errors = chances - targets
    centred = logits - (chances * logits).sum(1, keepdims=True)
    curvature = np.empty((len(parameters), len(parameters)))
    curvature[0, 0] = (chances * centred**2).sum()
    curvature[0, 1:] = curvature[1:, 0] = (chances * centred).sum(0)
    # einsum, unlike BLAS, gives the same bits whatever the number of threads.
    curvature[1:, 1:] = np.diag(chances.sum(0)) - np.einsum("nc,nd->cd", chances, chances)
    return {
        "loss": np.array([-(targets * logs).sum()]),
        "gradient": np.concatenate([[(errors * logits).sum()], errors.sum(0)]),
        "curvature": curvature,
    }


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
