"""Two ways to run a model for a while: on batch statistics, and with HeteroFL's scaler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmeadow.common.models.classifier import Classifier


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: m for name, m in model.named_modules() if isinstance(m, _BatchNorm)}


@contextmanager
def batch_statistics(model: Classifier) -> Iterator[None]:
    """No dropout. Each BatchNorm uses its batch's statistics, and leaves them in its buffers."""
    momenta = {norm: norm.momentum for norm in batch_norms(model.eval()).values()}
    for norm in momenta:
        norm.train().momentum = 1.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum


@contextmanager
def scaled(model: Classifier, scale: float) -> Iterator[None]:
    """Multiply each hidden layer's output. A BatchNorm would only undo that, so it is spared."""
    with ExitStack() as hooks:
        if scale != 1 and not batch_norms(model):
            for layer in model.backbone.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    hook = layer.register_forward_hook(lambda _layer, _input, out: out * scale)
                    hooks.enter_context(hook)
        yield
