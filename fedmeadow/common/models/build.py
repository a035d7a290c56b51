"""From a spec to a freshly initialised `Classifier`."""

import torch
from torch import Tensor, nn

from fedmeadow.common.device import CPU, seeded
from fedmeadow.common.models.architectures.backbones import ARCHITECTURES, use_group_norm
from fedmeadow.common.models.architectures.foreign import adopt_module, last_linear
from fedmeadow.common.models.architectures.narrow import narrow
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.kinds import inputs_of
from fedmeadow.common.models.spec import ModelSpec, check_architecture, is_factory, task_of
from fedmeadow.common.models.text.backbone import TextBackbone
from fedmeadow.common.seeds import derive_seed


def build_model(spec: ModelSpec, seed: int = 0, device: torch.device = CPU) -> Classifier:
    check_architecture(spec.architecture, spec.image_size, spec.width)
    with seeded(derive_seed(seed, "model")):
        if spec.encoder:
            backbone = TextBackbone(spec.encoder)
            return _classifier(
                spec, backbone, nn.Linear(backbone.features, len(spec.classes)), device
            )
        if spec.architecture in ARCHITECTURES:
            module = ARCHITECTURES[spec.architecture](spec)
            name = last_linear(module)
        else:
            module, name = adopt_module(spec)
        if spec.width < 1:
            narrow(module, spec.width)
        if spec.norm == "group":
            use_group_norm(module)
        head = module.get_submodule(name)
        assert isinstance(head, nn.Linear)
        if head.bias is None:
            head.bias = nn.Parameter(torch.zeros(head.out_features))
    module.set_submodule(name, nn.Identity())
    return _classifier(spec, module, head, device)


def _classifier(
    spec: ModelSpec, backbone: nn.Module, head: nn.Module, device: torch.device
) -> Classifier:
    model = Classifier(inputs_of(spec), backbone, head).to(device)
    model.spec = spec
    model.task = task_of(spec)
    model.in_own_unit = model.task.in_own_unit
    # A user's `view` may not accept channels last, and in that layout BatchNorm has given wrong
    # gradients on MPS.
    if is_factory(spec.architecture) or device.type == "mps":
        model.preprocessing = nn.Sequential(model.preprocessing, _Contiguous())
    else:
        for tensor in (t for t in (*model.parameters(), *model.buffers()) if t.ndim == 4):
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return model


class _Contiguous(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        # `contiguous` would keep a grey image's strides, which pass for channels last.
        return images.clone(memory_format=torch.contiguous_format)
