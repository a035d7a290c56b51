"""From a spec to a freshly initialised `Classifier`."""

from importlib import import_module

import torch
from torch import Tensor, nn

from fedmeadow.common.device import CPU, seeded
from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.models.backbones import ARCHITECTURES, use_group_norm
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.kinds import inputs_of, task_of
from fedmeadow.common.models.libraries import LIBRARIES
from fedmeadow.common.models.narrow import narrow
from fedmeadow.common.models.spec import ModelSpec, check_architecture, is_factory
from fedmeadow.common.seeds import derive_seed


def build_model(spec: ModelSpec, seed: int = 0, device: torch.device = CPU) -> Classifier:
    check_architecture(spec.architecture, spec.image_size, spec.width)
    with seeded(derive_seed(seed, "model")):
        module = ARCHITECTURES.get(spec.architecture, _foreign_module)(spec)
        if spec.width < 1:
            narrow(module, spec.width)
        if spec.norm == "group":
            use_group_norm(module)
        name, head = _last_linear(module)
        if head.bias is None:
            head.bias = nn.Parameter(torch.zeros(head.out_features))
    module.set_submodule(name, nn.Identity())
    model = Classifier(inputs_of(spec), module, head).to(device)
    model.spec, model.task = spec, task_of(spec)
    if is_factory(spec.architecture):  # a user's `view` may not accept channels last
        model.pixels = nn.Sequential(model.pixels, _Contiguous())
    else:
        model.to(memory_format=torch.channels_last)
    return model


class _Contiguous(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous()


def _last_linear(module: nn.Module) -> tuple[str, nn.Linear]:
    found = [(name, m) for name, m in module.named_modules() if isinstance(m, nn.Linear) and name]
    if not found:
        raise ValueError("it holds no nn.Linear to serve as the head")
    return found[-1]


def _foreign_module(spec: ModelSpec) -> nn.Module:
    path, name = spec.architecture.split(":")
    try:
        if path in LIBRARIES:
            module = LIBRARIES[path].module(name, spec)
        else:
            make = getattr(import_module(path), name)
            module = make(num_classes=task_of(spec).outputs, in_channels=spec.channels)
        _check_ends_in_head(module, spec)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"model.name = '{spec.architecture}' cannot be used: {explain(error)}"
        ) from error
    return module


@torch.no_grad()
def _check_ends_in_head(module: nn.Module, spec: ModelSpec) -> None:
    outputs: list[Tensor] = []
    _, head = _last_linear(module)
    with head.register_forward_hook(lambda _head, _input, output: outputs.append(output.clone())):
        logits = module.eval()(torch.randn(2, spec.channels, spec.image_size, spec.image_size))
    if logits.shape != (2, task_of(spec).outputs) or not torch.equal(logits, outputs[-1]):
        raise ValueError("it must return the output of its last nn.Linear, one logit a class")
