"""The bounds that noise relies on: a client's clipped update, and examples that do not mix."""

import math

import numpy as np
from torch import Tensor

from fedmeadow.common.arrays import Arrays, dot
from fedmeadow.common.errors import PrivacyError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.privacy.noise import with_noise
from fedmeadow.common.protocol.contribution import Delta, moved

_FLOAT32_ROUNDING = 2.0**-23
_CLOSE = 0.01  # a GPU may compute in TF32, and by another algorithm for each size of batch


def clipped(delta: Delta, clip: float, deviation: float = 0.0) -> Arrays:
    """Return the trainable arrays after a move of at most `clip`, with noise of `deviation`."""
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
    return math.sqrt(sum(dot(values, values) for values in flat))


def probes_for(model: Classifier) -> Tensor:
    """Return a few made-up inputs, on the model's device."""
    device = next(model.head.parameters()).device
    return model.inputs.probes().to(device)


def require_separate(model: Classifier) -> None:
    """Raise PrivacyError if an example's features depend on the others in its batch."""
    probes = probes_for(model)
    together = model.extract(probes)
    for row, probe in enumerate(probes.split(1)):
        if (model.extract(probe)[0] - together[row]).norm() > _CLOSE * together[row].norm():
            raise PrivacyError(
                f"model.name = '{model.spec.architecture}' cannot be used with privacy.epsilon: "
                "its features of one example depend on the rest of the batch, as with a BatchNorm "
                "that keeps no running statistics."
            )
