"""With sub-models, each entry of an array is averaged over the clients that hold it."""

from collections.abc import Mapping

import numpy as np

from fedmeadow.common.arrays import Arrays
from fedmeadow.strategies.contract.sub_model import SubModel


def among_holders(
    delta: Arrays, sub_models: Mapping[str, SubModel], weights: Mapping[str, float]
) -> Arrays:
    """From a mean over all clients, to which non-holders added 0, to the mean over the holders."""
    if not sub_models:
        return delta
    coverage = {name: np.zeros(array.shape) for name, array in delta.items()}
    total = 0.0
    for client in sorted(weights):
        sub_models[client].cover(coverage, weights[client])
        total += weights[client]
    return {
        name: delta[name] * np.divide(total, held, out=np.zeros_like(held), where=held > 0)
        for name, held in coverage.items()
    }
