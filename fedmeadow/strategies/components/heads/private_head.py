"""The closed-form head from noisy sums: Mehta et al. (2022), but as LDA on centred features.

Each question's answer is a sum over groups of examples, such as patients, to which one group adds a
vector of length 1 at most: the mean of its examples' vectors. The answer's parts are scaled by the
roots of their shares, so the same noise goes on every entry.
"""

import math
from collections.abc import Callable

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.errors import PrivacyError
from fedmeadow.common.privacy.budget import CENTRE, MOMENTS
from fedmeadow.common.privacy.noise import with_noise

_SHARES = {
    CENTRE: {"size": 0.1, "lengths": 0.3, "sums": 0.6},
    MOMENTS: {"size": 0.02, "lengths": 0.03, "sums": 0.67, "squares": 0.28},
}
VARIANCE = "variance"  # beside the sums: that of the noise in each entry
# The model's scale is not known in advance, so lengths are counted in bins of half an octave.
_LOG_LENGTHS = np.arange(-10, 14, 0.5)
_PEAK_BINS = 3
_CLEAR_PEAK = 3.5  # standard deviations of the noise


def answer_shapes(question: str, classes: int, width: int) -> Shapes:
    """Return the shapes of a client's answer to one of the two questions."""
    rows = classes if question == MOMENTS else 1
    shapes = {"size": (rows,), "lengths": _LOG_LENGTHS.shape, "sums": (rows, width)}
    squares = {"squares": (width * (width + 1) // 2,)} if question == MOMENTS else {}
    return shapes | squares | {VARIANCE: (1,)}


def bounded_sums(
    question: str,
    features: Array,
    labels: Array,
    classes: int,
    given: Arrays,
    groups: Array | None = None,
) -> Arrays:
    """Return the sums without noise. Without `groups`, each example is a group of its own.

    Features that are not finite count as those of no example.
    """
    if labels.ndim != 1:  # only the server checks a method's task, and a site cannot trust it
        raise PrivacyError("The private head needs one label an example.")
    centre = given[CENTRE].reshape(features.shape[1]) if question == MOMENTS else 0
    centred = features.astype(np.float64) - centre
    lengths = np.linalg.norm(centred, axis=1)
    used = np.isfinite(lengths)
    lengths = lengths[used].clip(2.0**-100)
    directions = centred[used] / lengths[:, None]
    weights = np.ones(len(lengths))
    if groups is not None:
        _, places, sizes = np.unique(groups[used], return_inverse=True, return_counts=True)
        weights = 1 / sizes[places]
    weighted = directions * weights[:, None]
    shapes = answer_shapes(question, classes, features.shape[1])
    sums = {name: np.zeros(shapes[name]) for name in _SHARES[question]}
    rows = labels[used] if question == MOMENTS else np.zeros(len(lengths), int)
    np.add.at(sums["size"], rows, weights)
    np.add.at(sums["sums"], rows, weighted)
    bins = np.searchsorted(_LOG_LENGTHS[1:] - 0.25, np.log2(lengths))
    np.add.at(sums["lengths"], bins, weights)
    if question == MOMENTS:
        upper, scale = _triangle(features.shape[1])
        sums["squares"] = (weighted.T @ directions)[upper] * scale
    return {name: sums[name] * math.sqrt(share) for name, share in _SHARES[question].items()}


def noisy_answer(sums: Arrays, deviation: float) -> Arrays:
    """Return the sums with Gaussian noise on each entry, and with its variance recorded."""
    noisy = {name: with_noise(array, deviation) for name, array in sums.items() if name != VARIANCE}
    return noisy | {VARIANCE: np.asarray(sums.get(VARIANCE, np.zeros(1)) + deviation**2)}


def fit_private_head(
    ask: Callable[[str, Arrays], Arrays], shrinkage: float
) -> tuple[Arrays, float, Array]:
    """Fit a linear head on the features as they are. `ask` gives the total for a question.

    It returns the head, how much of a usual class's sum is noise, and each class's noisy size.
    """
    total, deviations = _unscaled(CENTRE, ask(CENTRE, {}))
    [directions] = total["sums"]
    width = total["sums"].shape[1]
    length = _usual_length(total["lengths"], deviations["lengths"]) or math.sqrt(width)
    # Where the noise is most of the sum, it is a worse centre than 0 (James and Stein, 1961).
    trust = max(1 - width * deviations["sums"] ** 2 / (directions @ directions), 0)
    centre = trust * length * directions / max(total["size"][0], np.linalg.norm(directions))

    total, deviations = _unscaled(MOMENTS, ask(MOMENTS, {CENTRE: centre.astype(np.float32)}))
    length = _usual_length(total["lengths"], deviations["lengths"]) or length
    sizes = total["size"].clip(deviations["size"])
    means = total["sums"] / sizes[:, None]
    scatter = np.zeros((width, width))
    upper, scale = _triangle(width)
    scatter[upper] = scatter.T[upper] = total["squares"] / scale
    values, vectors = np.linalg.eigh(scatter - total["sums"].T @ means)
    # The noise alone gives a matrix of this width eigenvalues of about the second term.
    ridge = shrinkage * sizes.sum() / width + math.sqrt(width) * deviations["squares"]
    weight = sizes.sum() * (means @ vectors / (values.clip(0) + ridge)) @ vectors.T
    bias = -(weight * means).sum(1) / 2 - weight @ centre / length
    head = {"weight": (weight / length).astype(np.float32), "bias": bias.astype(np.float32)}
    energy = float(np.median(np.square(total["sums"]).sum(1)))
    return head, min(width * deviations["sums"] ** 2 / energy, 1), sizes


def _unscaled(question: str, total: Arrays) -> tuple[Arrays, dict[str, float]]:
    """Return the sums at their own scale, and the deviation of the noise in each."""
    roots = {name: math.sqrt(share) for name, share in _SHARES[question].items()}
    deviation = math.sqrt(max(float(total[VARIANCE][0]), 1e-12))
    sums = {name: total[name].astype(np.float64) / root for name, root in roots.items()}
    return sums, {name: deviation / root for name, root in roots.items()}


def _usual_length(histogram: Array, deviation: float) -> float | None:
    """Return the length at the histogram's highest peak, or None if noise could explain it."""
    heights = np.convolve(histogram, np.ones(_PEAK_BINS), "same")
    if heights.max() < _CLEAR_PEAK * deviation * math.sqrt(_PEAK_BINS):
        return None
    near = np.abs(np.arange(len(heights)) - heights.argmax()) <= _PEAK_BINS // 2
    return float(2 ** np.average(_LOG_LENGTHS[near], weights=histogram[near].clip(0)))


def _triangle(width: int) -> tuple[tuple[Array, ...], Array]:
    """Return the upper triangle's indices, and the factors that make it as long as the whole."""
    rows, columns = np.triu_indices(width)
    return (rows, columns), np.where(rows == columns, 1, math.sqrt(2))
