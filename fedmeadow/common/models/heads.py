"""The kinds of head that a model can have: linear, or scoring against a fixed frame."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays

_NORM_EPSILON = 1e-5


class FrameHead(nn.Module):
    """A head whose logits are scaled cosines between a frame's rows and the features.

    The features are first projected to the frame's width, or else normalised.
    """

    def __init__(self, classes: int, features: int, projected: bool) -> None:
        super().__init__()
        self.inner = (
            nn.Linear(features, classes) if projected else nn.BatchNorm1d(features, _NORM_EPSILON)
        )
        width = classes if projected else features
        self.frame = nn.Parameter(torch.zeros(classes, width), requires_grad=False)
        self.temperature = nn.Parameter(torch.ones(1), requires_grad=projected)

    def forward(self, features: Tensor) -> Tensor:
        direction = F.normalize(self.inner(features).float(), eps=1e-12)
        return self.temperature * F.linear(direction, self.frame)


def head_for(arrays: Mapping[str, Array]) -> nn.Module:
    """Return the head that these arrays describe, holding them."""
    head: nn.Module
    with torch.device("meta"):  # no memory, and no draw from the caller's random numbers
        if "frame" in arrays:
            inner = arrays["inner.weight"]
            head = FrameHead(len(arrays["frame"]), inner.shape[-1], projected=inner.ndim == 2)
        else:
            classes, features = arrays["weight"].shape
            head = nn.Linear(features, classes, bias="bias" in arrays)
    head.load_state_dict({name: torch.tensor(a) for name, a in arrays.items()}, assign=True)
    return head


def as_linear(arrays: Mapping[str, Array]) -> Arrays:
    """Return the weight and bias of a linear head that predicts the same classes."""
    if "frame" not in arrays:
        return dict(arrays)
    frame = arrays["temperature"] * arrays["frame"]
    weight = arrays["inner.weight"]
    bias = arrays["inner.bias"]
    # einsum, unlike BLAS, gives the same bits whatever the number of threads.
    if weight.ndim == 2:
        rows = np.einsum("cq,qd->cd", frame, weight)
    else:
        scale = weight / np.sqrt(arrays["inner.running_var"] + _NORM_EPSILON)
        rows = frame * scale
        bias = bias - scale * arrays["inner.running_mean"]
    return {"weight": rows, "bias": np.einsum("cq,q->c", frame, bias)}
