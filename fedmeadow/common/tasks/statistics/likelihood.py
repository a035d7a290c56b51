"""The loss of `scale * logits + shifts`, with its derivatives. They add up across clients."""

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.tasks.statistics.counts import Outputs


def likelihood_shapes(parameters: int) -> Shapes:
    return {"loss": (1,), "gradient": (parameters,), "curvature": (parameters, parameters)}


def likelihood(outputs: Outputs, parameters: Array, classes: Array, smoothing: float) -> Arrays:
    """`parameters` are the scale, then a shift for each of the `classes` that are not masked."""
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
