"""A client's update, cut to the length that `privacy.unit = "client"` allows."""

import math

import numpy as np

from fedmeadow.common.arrays import Arrays, dot
from fedmeadow.common.privacy.noise import with_noise
from fedmeadow.common.protocol.contribution import Delta, moved

_FLOAT32_ROUNDING = 2.0**-23


def clipped(delta: Delta, clip: float, deviation: float = 0.0) -> Arrays:
    """The trainable arrays after a move of at most `clip`, with noise of `deviation` on it."""
    steps = {name: delta[name] for name in delta.trainable}
    length = _length(steps)
    if not math.isfinite(length):  # to fail instead would tell of the data
        steps = {name: np.zeros_like(step) for name, step in steps.items()}
        length = 0.0
    # The weights travel in float32, whose rounding may lengthen the move by this much.
    slack = _FLOAT32_ROUNDING * (_length({name: delta.origin[name] for name in steps}) + clip)
    factor = min(max(clip - slack, 0) / length, 1) if length else 1
    steps = {name: factor * step for name, step in steps.items()}
    if deviation:
        steps = {name: with_noise(step, deviation) for name, step in steps.items()}
    return moved(delta.origin, steps)


def _length(arrays: Arrays) -> float:
    flat = (array.astype(np.float64, copy=False).ravel() for array in arrays.values())
    return math.sqrt(sum(dot(one, one) for one in flat))
