"""From a spec to a freshly initialised `Classifier`."""

import math
from fractions import Fraction

import torch
from torch import Tensor, nn

from fedmeadow.common.device import CPU, seeded
from fedmeadow.common.modalities.registry import check_takes
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.foreign import adopt_module, is_foreign, last_linear, make_module
from fedmeadow.common.models.spec import (
    ModelSpec,
    check_architecture,
    is_factory,
    networks_of,
    task_of,
)
from fedmeadow.common.seeds import derive_seed

_GROUPS = 2  # of a GroupNorm


def build_model(spec: ModelSpec, seed: int = 0, device: torch.device = CPU) -> Classifier:
    """Return the model that `spec` describes, with the initial weights of this seed."""
    check_architecture(spec.architecture, spec.width)
    check_takes(spec.architecture, spec.modality)
    with seeded(derive_seed(seed, "model")):
        backbone, head = _backbone_and_head(spec)
    model = Classifier(networks_of(spec), backbone, head).to(device)
    model.spec = spec
    model.task = task_of(spec)
    model.in_own_unit = model.task.in_own_unit
    # A user's `view` may not accept channels last, and in that layout BatchNorm has given wrong
    # gradients on MPS.
    if is_factory(spec.architecture) or device.type == "mps":
        model.preprocessing = nn.Sequential(model.preprocessing, _Contiguous())
    else:
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return model


def kept_channels(channels: int, width: float) -> int:
    """Return a layer's channels at a width. In floating point, 0.07 * 100 would round up to 8."""
    return math.ceil(Fraction(str(width)) * channels)


def _backbone_and_head(spec: ModelSpec) -> tuple[nn.Module, nn.Linear]:
    if is_foreign(spec.architecture):
        module, head_name = adopt_module(spec)
    else:
        module = make_module(spec)
        head_name = last_linear(module)
    if spec.width < 1:
        _narrow(module, spec.width)
    if spec.norm == "group":
        for name, layer in list(module.named_modules()):
            if isinstance(layer, nn.BatchNorm2d):
                module.set_submodule(name, nn.GroupNorm(_GROUPS, layer.num_features))
    head = module.get_submodule(head_name)
    assert isinstance(head, nn.Linear)
    if head.bias is None:
        head.bias = nn.Parameter(torch.zeros(head.out_features))
    module.set_submodule(head_name, nn.Identity())
    return module, head


def _narrow(module: nn.Module, width: float) -> None:
    """Replace each layer by a fresh, narrower one. Inputs and outputs are never cut."""
    layers = [
        (name, layer) for name, layer in module.named_modules() if list(layer.parameters(False))
    ]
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


class _Contiguous(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        # `contiguous` would keep a grey image's strides, which pass for channels last.
        return inputs.clone(memory_format=torch.contiguous_format)
