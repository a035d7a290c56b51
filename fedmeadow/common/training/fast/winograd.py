"""Convolutions by Winograd's minimal filtering, which needs up to four times fewer multiplications.

From Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A wide layer of 3
by 3 kernels is transformed in tiles, whose 6 by 6 inputs give 4 by 4 outputs. One of 5 by 5 is
transformed down its columns alone, in strips of 9 rows, which costs far less.

Which way a layer takes follows from its shapes, and never from a timing, so that every machine
chooses the same.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import pick_precision
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.training.plan import Groups, Plan
from fedmeadow.common.training.step import EagerStep

_POINTS = np.array([0.0, 1, -1, 2, -2, 0.5, -0.5, 4])  # of interpolation, beside infinity
_TILE = 6
_STRIP = 9
# With fewer, the transforms cost more than they save.
_FEWEST_CHANNELS = 32
_WIDE = 64
_FEWEST_TILES = 32
_FEWEST_STRIPS = 128
_MOST_ROWS = 64  # one matrix transforms all strips of a column, so its cost grows as their square
_MOST_IN_WINDOWS = 1 << 22  # values, beyond which the processor's cache no longer helps
_CHUNK = 1 << 18  # transformed values at a time, so that they stay in the processor's cache
_CHUNK_TILES = 256  # but shorter matrix products are slow

Convolve = Callable[[Tensor, Tensor, Tensor | None, int], Tensor]  # the last is the padding


def wants_winograd(settings: Train, device: torch.device) -> bool:
    """Return whether `train.winograd` is set and applies, which it does on a CPU in fp32."""
    if not settings.winograd or device.type != "cpu":
        return False
    return pick_precision(settings.precision, device) == "fp32"


class WinogradStep(EagerStep):
    """The eager step, with Winograd's convolutions in the forward pass of its wide layers."""

    def __init__(self, model: Classifier, plan: Plan, groups: Groups, device: torch.device) -> None:
        super().__init__(model, plan, groups, device)
        # The older kind of backward hook is shown the gradients of a layer's last operator.
        self._layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.Conv2d)
            and layer.in_channels >= _FEWEST_CHANNELS
            and not layer._backward_hooks
        ]

    def losses(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        as_0_3 = self.plan.settings.winograd == "tiles"
        with WinogradMode(only_tiles=True) if as_0_3 else _mode_within(self._layers):
            return super().losses(inputs, labels)


@contextmanager
def _mode_within(layers: Sequence[nn.Conv2d]) -> Iterator[None]:
    """Let these layers convolve in the mode. Around a whole model it would slow every operator."""
    for layer in layers:
        vars(layer)["_conv_forward"] = partial(_convolve_in_mode, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["_conv_forward"]


def _convolve_in_mode(layer: nn.Conv2d, *tensors: Any, **named: Any) -> Tensor:
    with nullcontext() if torch.compiler.is_compiling() else WinogradMode():
        outputs: Tensor = type(layer)._conv_forward(layer, *tensors, **named)
    return outputs


class WinogradMode(TorchFunctionMode):
    """Within this mode, each convolution that gains from Winograd's method is computed by it.

    With `only_tiles`, it chooses as release 0.3 did, whose runs must resume to the same weights.
    """

    def __init__(self, only_tiles: bool = False) -> None:
        super().__init__()
        self._only_tiles = only_tiles

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # As `nn.Conv2d` calls it: with all its arguments, by position.
        convolve = None
        if func is F.conv2d and len(args) == 7 and _is_ordinary(*args[:3]) and _fits(*args):
            convolve = _faster_way(args[0], args[1], args[4][0], self._only_tiles)
        if convolve is None:
            return func(*args, **(kwargs or {}))
        inputs, weight, bias, _, padding = args[:5]
        outputs = convolve(inputs, weight, bias, padding[0])
        # Laid out as PyTorch's would be, since a user's `view` may not accept channels last.
        plain = inputs.is_contiguous() and weight.is_contiguous()
        return outputs.contiguous() if plain else outputs


def _is_ordinary(*tensors: Tensor | None) -> bool:
    """Return whether these are plain fp32 tensors, whose operators nothing traces or repeats."""
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    try:
        # `torch.utils.checkpoint` has such hooks. It repeats the layer later, outside the mode.
        with disable_saved_tensors_hooks("Hooks on saved tensors are in use."):
            return all(_is_plain(tensor) for tensor in tensors if tensor is not None)
    except RuntimeError:
        return False


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.is_cpu
        and not tensor.is_nested
        and torch.func.debug_unwrap(tensor) is tensor  # as it is not under `vmap` or `grad`
        and unpack_dual(tensor).tangent is None
    )


def _fits(
    inputs: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    """Return whether the method can serve these arguments of `conv2d`."""
    return (
        inputs.ndim == weight.ndim == 4
        and inputs.shape[1] == weight.shape[1]
        and weight.shape[2:] in ((3, 3), (5, 5))
        and (stride, dilation, groups) == ((1, 1), (1, 1), 1)
        and padding in ((0, 0), (1, 1), (2, 2))
    )


def _faster_way(inputs: Tensor, weight: Tensor, pad: int, only_tiles: bool) -> Convolve | None:
    """Return a way that halves this layer's multiplications and is worth its transforms, if any."""
    filters, channels, size, _ = weight.shape
    height, width = (max(side + 2 * pad - size + 1, 0) for side in inputs.shape[2:])
    narrower = min(filters, channels)
    if narrower < _FEWEST_CHANNELS:
        return None
    if only_tiles or (size == 3 and narrower >= _WIDE):
        tiles = _pieces(height, _TILE, size) * _pieces(width, _TILE, size)
        halves = 2 * tiles * _TILE**2 <= height * width * size**2
        return _InTiles.apply if halves and len(inputs) * tiles >= _FEWEST_TILES else None
    if size == 3 or filters < _WIDE:
        return None
    strips = _pieces(height, _STRIP, size)
    halves = 2 * strips * _STRIP <= height * size
    windows = len(inputs) * strips * width
    fits = height <= _MOST_ROWS and windows * _STRIP * size * channels <= _MOST_IN_WINDOWS
    return _in_strips if halves and fits and windows >= _FEWEST_STRIPS else None


def _pieces(outputs: int, length: int, size: int) -> int:
    """Return how many overlapping pieces of this `length` give so many outputs of a kernel."""
    return math.ceil(outputs / (length + 1 - size))


def _toom_cook(length: int, size: int) -> tuple[Array, Array, Array]:
    """Return the matrices that transform a piece, transform a kernel, and give the outputs."""

    def evaluation(terms: int) -> Array:
        finite = np.vander(_POINTS[: length - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(length)).T
    scale = np.abs(interpolation).max(1, keepdims=True)
    return interpolation / scale, evaluation(size) * scale, evaluation(length + 1 - size).T


def _constant(matrix: Array) -> Tensor:
    with torch.inference_mode(False):  # it is kept, and autograd could not save one made in there
        return torch.from_numpy(matrix).float().contiguous()


@cache
def _strip_transforms(size: int, rows: int, pad: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return those matrices for a whole column. Its transform is ordered as (place, strip)."""
    of_strip, of_kernel, to_output = _toom_cook(_STRIP, size)
    step = len(to_output)
    height = rows + 2 * pad - size + 1
    strips = _pieces(height, _STRIP, size)
    of_column = np.zeros((_STRIP, strips, strips * step + size - 1))
    to_column = np.zeros((strips, step, _STRIP, strips))
    for strip in range(strips):
        of_column[:, strip, strip * step : strip * step + _STRIP] = of_strip
        to_column[strip, :, :, strip] = to_output
    return (
        _constant(of_column.reshape(_STRIP * strips, -1)[:, pad : pad + rows]),
        _constant(of_kernel),
        _constant(to_column.reshape(strips * step, -1)[:height]),
    )


def _in_strips(inputs: Tensor, weight: Tensor, bias: Tensor | None, pad: int) -> Tensor:
    """Convolve by Winograd's method down the columns, and by a matrix product along the rows."""
    count, channels, rows, _ = inputs.shape
    filters, _, size, _ = weight.shape
    of_column, of_kernel, to_column = _strip_transforms(size, rows, pad)
    images = inputs.permute(2, 0, 3, 1)  # as (row, example, column, channel)
    images = F.pad(images, (0, 0, pad, pad)) if pad else images
    lines = (of_column @ images.reshape(rows, -1)).view(-1, images.shape[2], channels)
    windows = _Windows.apply(lines, size).view(_STRIP, -1, size * channels)
    kernels = of_kernel @ weight.permute(2, 0, 3, 1).reshape(size, -1)
    products = torch.bmm(windows, kernels.view(_STRIP, filters, -1).mT)
    outputs = to_column @ products.view(len(of_column), -1)
    outputs = outputs.view(len(to_column), count, -1, filters).permute(1, 3, 0, 2)
    outputs = outputs.clone(memory_format=torch.channels_last)
    return outputs if bias is None else outputs.add_(bias[:, None, None])


class _Windows(torch.autograd.Function):
    """`unfold` along dense lines of (column, channel), with a far quicker backward pass."""

    @staticmethod
    def forward(ctx: Any, lines: Tensor, size: int) -> Tensor:
        return lines.unfold(1, size, 1).mT.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        count, width, size, channels = upstream.shape
        of_lines = upstream.new_zeros(count, width + size - 1, channels)
        for shift in range(size):
            of_lines[:, shift : shift + width].add_(upstream[:, :, shift])
        return of_lines, None


@cache
def _transforms(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return Toom-Cook's matrices in two dimensions, for a flat tile, kernel and output."""
    tile, kernel, output = (_constant(np.kron(each, each)) for each in _toom_cook(_TILE, size))
    return tile, kernel, output


class _InTiles(torch.autograd.Function):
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
        ctx.save_for_backward(inputs, weight, kernels, *kept)
        ctx.geometry = size, pad, sides, at_once
        whole = outputs.view(count, rows * step, columns * step, filters)
        # Not a view, or autograd would refuse an in-place ReLU after it.
        return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        inputs, weight, kernels, *kept = ctx.saved_tensors
        size, pad, sides, at_once = ctx.geometry
        has_bias = ctx.needs_input_grad[2]
        if torch.is_grad_enabled():  # the gradients will be differentiated in turn
            stock = nn.grad  # type: ignore[attr-defined]
            return (
                stock.conv2d_input(inputs.shape, weight, upstream, padding=pad),
                stock.conv2d_weight(inputs, weight.shape, upstream, padding=pad),
                upstream.sum((0, 2, 3)) if has_bias else None,
                None,
            )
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
            upstream.sum((0, 1, 2)) if has_bias else None,
            None,
        )
