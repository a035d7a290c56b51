"""A built-in architecture with fewer channels in every hidden layer."""

import math
from fractions import Fraction

from torch import nn


def kept_channels(channels: int, width: float) -> int:
    """In exact fractions: in floating point, 0.07 * 100 would round up to 8."""
    return math.ceil(Fraction(str(width)) * channels)


def narrow(module: nn.Module, width: float) -> None:
    """Replace each layer by a fresh, narrower one. Inputs and classes are never cut."""
    layers = [(n, m) for n, m in module.named_modules() if any(True for _ in m.parameters(False))]
    produced = 0
    for position, (name, layer) in enumerate(layers):
        narrower: nn.Module
        if isinstance(layer, nn.Conv2d):
            produced = layer.out_channels
            narrower = nn.Conv2d(
                kept_channels(layer.in_channels, width) if position else layer.in_channels,
                kept_channels(produced, width),
                layer.kernel_size[0],
                layer.stride[0],
                int(layer.padding[0]),
                bias=layer.bias is not None,
            )
        elif isinstance(layer, nn.Linear):
            # After a flatten, each channel feeds a block of inputs.
            inputs = layer.in_features
            if position:
                inputs = kept_channels(produced, width) * (inputs // produced)
            produced = layer.out_features
            is_head = position == len(layers) - 1
            narrower = nn.Linear(inputs, produced if is_head else kept_channels(produced, width))
        else:
            assert isinstance(layer, nn.BatchNorm2d)
            narrower = nn.BatchNorm2d(kept_channels(layer.num_features, width))
        module.set_submodule(name, narrower)
