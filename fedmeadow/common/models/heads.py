"""The kinds of head that a model can have."""

from collections.abc import Mapping

import torch
from torch import nn

from fedmeadow.common.arrays import Array, Arrays


def head_for(arrays: Mapping[str, Array]) -> nn.Module:
    """The head that these arrays describe, holding them."""
    with torch.device("meta"):  # no memory, and no draw from the caller's random numbers
        classes, features = arrays["weight"].shape
        head = nn.Linear(features, classes)
    head.load_state_dict({name: torch.tensor(a) for name, a in arrays.items()}, assign=True)
    return head


def as_linear(arrays: Mapping[str, Array]) -> Arrays:
    """The weight and bias of a linear head that predicts the same classes."""
    return dict(arrays)
