"""Two ways to run a model for a while: on batch statistics, and with HeteroFL's scaler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import Classifier

_MEAN = ".running_mean"


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    """Return a model's BatchNorm layers by name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}


def has_blank_norms(arrays: Arrays) -> bool:
    """Say whether a model has BatchNorm layers, and none has seen data or been trained."""
    layers = [name.removesuffix(_MEAN) for name in arrays if name.endswith(_MEAN)]
    zero_at_first = (layer + ending for layer in layers for ending in (_MEAN, ".bias"))
    return bool(layers) and not any(arrays[name].any() for name in zero_at_first if name in arrays)


def is_normalised(model: nn.Module) -> bool:
    """Say whether a model has any normalisation layer."""
    norms = _BatchNorm | nn.GroupNorm | nn.LayerNorm
    return any(isinstance(layer, norms) for layer in model.modules())


@contextmanager
def batch_statistics(model: Classifier) -> Iterator[None]:
    """Run without dropout, with each BatchNorm using its batch's statistics and storing them."""
    momenta = {norm: norm.momentum for norm in batch_norms(model.eval()).values()}
    for norm in momenta:
        norm.train().momentum = 1.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum


@dataclass(frozen=True)
class Scale:
    """A forward hook that can be compared, and so be part of a recorded step."""

    factor: float

    def __call__(self, _layer: nn.Module, _input: object, output: Tensor) -> Tensor:
        return output * self.factor


def forward_hooks(model: nn.Module) -> list[tuple[str, object]]:
    """Return the forward hooks of all a model's layers, each with its layer's name."""
    return [
        (name, hook)
        for name, module in model.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    ]


@contextmanager
def scaled(model: Classifier, scale: float) -> Iterator[None]:
    """Multiply each hidden layer's output. A BatchNorm would only undo that, so it is spared."""
    with ExitStack() as hooks:
        if scale != 1 and not batch_norms(model):
            for layer in model.backbone.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(Scale(scale)))
        yield
