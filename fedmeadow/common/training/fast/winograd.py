"""Convolutions by Winograd's minimal filtering, which needs up to four times fewer multiplications.

From Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). Tiles of 6 by 6
inputs give 4 by 4 outputs of a 3 by 3 kernel, or 2 by 2 of a 5 by 5 one.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import pick_precision
from fedmeadow.common.training.step import EagerStep

_TILE = 6
_POINTS = np.array([0.0, 1, -1, 2, -2])  # of interpolation, with infinity as the sixth
# With fewer, the transforms cost more than they save.
_FEWEST_CHANNELS = 32
_FEWEST_TILES = 32
_CHUNK = 1 << 18  # transformed values at a time, so that they stay in the processor's cache
_CHUNK_TILES = 256  # but shorter matrix products are slow


def wants_winograd(settings: Train, device: torch.device) -> bool:
    """Return whether `train.winograd` is set and applies, which it does on a CPU in fp32."""
    if not settings.winograd or device.type != "cpu":
        return False
    return pick_precision(settings.precision, device) == "fp32"


class WinogradStep(EagerStep):
    """The eager step, with Winograd's convolutions in its forward pass."""

    def losses(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with WinogradMode():
            return super().losses(inputs, labels)


class WinogradMode(TorchFunctionMode):
    """Within this mode, each convolution that gains from Winograd's method is computed by it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # As `nn.Conv2d` calls it: with all its arguments, by position.
        if func is F.conv2d and len(args) == 7 and _gains(*args):
            inputs, weight, bias, _, padding = args[:5]
            outputs = _Convolution.apply(inputs, weight, bias, padding[0])
            # Laid out as PyTorch's would be, since a user's `view` may not accept channels last.
            plain = inputs.is_contiguous() and weight.is_contiguous()
            return outputs.contiguous() if plain else outputs
        return func(*args, **(kwargs or {}))


def _gains(
    inputs: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    """Return whether these arguments of `conv2d` fit the method, and halve the multiplications."""
    size = weight.shape[2]
    if not (
        inputs.ndim == 4
        and inputs.dtype == weight.dtype == torch.float32
        and weight.shape[3] == size in (3, 5)
        and (stride, dilation, groups) == ((1, 1), (1, 1), 1)
        and padding in ((0, 0), (1, 1), (2, 2))
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
    ):
        return False
    sides = [max(side + 2 * padding[0] - size + 1, 0) for side in inputs.shape[2:]]
    tiles = math.prod(-(-side // (_TILE + 1 - size)) for side in sides)
    halves = 2 * tiles * _TILE**2 <= math.prod(sides) * size**2
    return halves and len(inputs) * tiles >= _FEWEST_TILES


@cache
def _transforms(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return Toom-Cook's matrices in two dimensions, for a flat tile, kernel and output."""

    def evaluation(terms: int) -> Any:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(_TILE)).T
    scale = np.abs(interpolation).max(1, keepdims=True)
    matrices = interpolation / scale, evaluation(size) * scale, evaluation(_TILE + 1 - size).T
    tile, kernel, output = (torch.tensor(np.kron(matrix, matrix)).float() for matrix in matrices)
    return tile, kernel, output


class _Convolution(torch.autograd.Function):
    """It holds images as (example, row, column, channel), and tiles as (place, tile, channel)."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, pad: int) -> Tensor:
        count, channels, *sides = inputs.shape
        filters, _, size, _ = weight.shape
        step = _TILE + 1 - size
        of_tile, of_kernel, to_output = _transforms(size)
        height, width = (side + 2 * pad - size + 1 for side in sides)
        rows = -(-height // step)
        columns = -(-width // step)
        margins = (0, 0, pad, pad + -width % step, pad, pad + -height % step)
        kernels = of_kernel @ weight.permute(2, 3, 0, 1).reshape(size**2, -1)
        kernels = kernels.view(-1, filters, channels)
        outputs = inputs.new_empty(count, rows, step, columns, step, filters)
        at_once = max(_CHUNK // (_TILE**2 * channels), _CHUNK_TILES) // (rows * columns) or 1
        kept = []
        for images, into in zip(inputs.split(at_once), outputs.split(at_once), strict=True):
            images = images.permute(0, 2, 3, 1)
            images = F.pad(images, margins) if any(margins) else images
            tiles = images.unfold(1, _TILE, step).unfold(2, _TILE, step).permute(4, 5, 0, 1, 2, 3)
            kept.append((of_tile @ tiles.reshape(_TILE**2, -1)).view(_TILE**2, -1, channels))
            found = to_output @ torch.bmm(kept[-1], kernels.mT).flatten(1)
            found = found.view(step, step, -1, rows, columns, filters).permute(2, 3, 0, 4, 1, 5)
            if bias is None:
                into.copy_(found)
            else:
                torch.add(found, bias, out=into)
        ctx.save_for_backward(kernels, *kept)
        ctx.geometry = size, pad, sides, at_once
        whole = outputs.view(count, rows * step, columns * step, filters)
        # Not a view, or autograd would refuse an in-place ReLU after it.
        return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        kernels, *kept = ctx.saved_tensors
        size, pad, sides, at_once = ctx.geometry
        step = _TILE + 1 - size
        of_tile, of_kernel, to_output = _transforms(size)
        count, filters, height, width = upstream.shape
        channels = kernels.shape[2]
        rows = -(-height // step)
        columns = -(-width // step)
        margins = (0, 0, 0, -width % step, 0, -height % step)
        upstream = upstream.permute(0, 2, 3, 1)
        upstream = F.pad(upstream, margins) if any(margins) else upstream
        padded = count, rows * step + size - 1, columns * step + size - 1, channels
        of_inputs = upstream.new_zeros(padded)
        of_kernels = torch.empty_like(kernels)
        chunks = zip(upstream.split(at_once), of_inputs.split(at_once), kept, strict=True)
        for number, (part, into, tiles) in enumerate(chunks):
            part = part.reshape(-1, rows, step, columns, step, filters).permute(2, 4, 0, 1, 3, 5)
            part = (to_output.T @ part.reshape(step**2, -1)).view(_TILE**2, -1, filters)
            of_kernels.baddbmm_(part.mT, tiles, beta=min(number, 1))
            found = of_tile.T @ torch.bmm(part, kernels).flatten(1)
            found = found.view(_TILE, _TILE, -1, rows, columns, channels).permute(2, 3, 4, 5, 0, 1)
            overlapping = into.unfold(1, _TILE, step).unfold(2, _TILE, step)
            for top, left in product(range(0, _TILE, step), repeat=2):  # these pieces are apart
                piece = (..., slice(top, top + step), slice(left, left + step))
                overlapping[piece].add_(found[piece])
        of_weight = (of_kernel.T @ of_kernels.flatten(1)).view(size, size, filters, channels)
        return (
            of_inputs[:, pad : pad + sides[0], pad : pad + sides[1]].permute(0, 3, 1, 2),
            of_weight.permute(2, 3, 0, 1),
            upstream.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None,
            None,
        )
