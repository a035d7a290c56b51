"""Whether a replay does what the eager step does. It repeats the kernels, and no Python."""

import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedmeadow.common.training.fast.lane import Lane

# Of a step's own length. cuDNN adds in no fixed order, and in bf16 that can flip a last bit.
_TOLERANCE = 0.02
_PLAIN = (int, float, str, Tensor)


def python_state(model: nn.Module) -> list[object]:
    """Return what a step may change, and a replay cannot: the CPU's generators and attributes."""
    generators = [random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()]
    return [generators, fixed_by_graph(model)]


def fixed_by_graph(model: nn.Module) -> list[object]:
    """Return what a graph takes for constant: the layers' plain attributes and tensors' places."""
    return [
        _place_or_value(value) if isinstance(value, Tensor) else value
        for module in model.modules()
        for named in (vars(module), module._parameters, module._buffers)
        for value in named.values()
        if isinstance(value, _PLAIN)
    ]


def _place_or_value(tensor: Tensor) -> object:
    if tensor.layout != torch.strided:
        return id(tensor)
    if tensor.is_cpu and not tensor.ndim:  # a kernel gets it as it gets a number
        return tensor.item()
    return tensor.data_ptr()


class Snapshot:
    """Copies of tensors, in groups that are judged apart, and of a lane's generator."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], lane: Lane) -> None:
        self._groups = [[tensor.detach() for tensor in group] for group in groups if group]
        self._copies = [[tensor.clone() for tensor in group] for group in self._groups]
        self._lane = lane
        self._generator_state = lane.generator.get_state()

    def restore(self) -> None:
        """Put the tensors and the generator back as they were."""
        for group, copies in zip(self._groups, self._copies, strict=True):
            torch._foreach_copy_(group, copies)
        self._lane.generator.set_state(self._generator_state)

    def distances(self) -> list[float]:
        """Return how far each group has moved since."""
        squares = [
            torch.stack([_squared_distance(*pair) for pair in zip(*both, strict=True)]).sum()
            for both in zip(self._groups, self._copies, strict=True)
        ]
        return [math.sqrt(square) for square in torch.stack(squares).tolist()]


def agrees(step_lengths: Sequence[float], errors: Sequence[float]) -> bool:
    """Return whether a replay's errors are rounding, beside how far the eager step moved."""
    pairs = zip(step_lengths, errors, strict=True)
    return all(error <= _TOLERANCE * length for length, error in pairs)


def _squared_distance(tensor: Tensor, other: Tensor) -> Tensor:
    # A mask may hold infinities, which differ from themselves by NaN.
    return (tensor.float() - other.float()).masked_fill(tensor == other, 0).square().sum()
