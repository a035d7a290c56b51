"""Tries a model that is not ours on one batch, before round 1."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fedmeadow.common.device import seeded
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.architectures.backbones import ARCHITECTURES
from fedmeadow.common.models.architectures.foreign import failures_named
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.spec import ModelSpec, is_factory
from fedmeadow.common.notices import tell

_SMALLEST_PATCH = 4
_MOST_UNSEEN = 0.25  # of a side; pooling often loses a row or two


def try_one_batch(spec: ModelSpec, strict: bool) -> None:
    """Unless `strict`, a model that sees only a part of each image gets a note."""
    if spec.architecture in ARCHITECTURES or spec.kind != "images":
        return
    model = build_model(spec)
    size = spec.image_size
    with seeded(0):
        images = torch.rand(4, size, size, spec.channels).mul(255).requires_grad_()
        with failures_named(spec, " in training mode"):
            patch = _train_once(model, images)
        with failures_named(spec, " in evaluation mode"):
            if model.eval()(images[:1].detach()).shape != (1, model.task.outputs):
                raise ValueError("a batch of one image loses its first axis. Avoid squeeze()")
    seen = _side_seen(images.grad) if is_factory(spec.architecture) else size
    if patch and size % patch:
        seen = size - size % patch
        mend = f"Set data.image-size = {size - size % -patch}."
    elif seen <= (1 - _MOST_UNSEEN) * size:
        mend = "Set data.image-size to a multiple of its patches, or data.strict = false."
    else:
        return
    fault = f"model.name = '{spec.architecture}' sees only {seen} of {size} pixels a side. {mend}"
    if strict:
        raise InputError(fault)
    tell(fault)


def _train_once(model: Classifier, images: Tensor) -> int:
    """The side of the patches into which it cuts the image, or 0."""
    patches = [0]

    def measure(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(layer, nn.Conv2d)
        side = layer.kernel_size[0]
        tiles = layer.stride == layer.kernel_size == (side, side) and layer.padding == (0, 0)
        if (
            tiles
            and side >= _SMALLEST_PATCH
            and inputs
            and inputs[0].shape[2:] == images.shape[1:3]
        ):
            patches.append(side)

    with ExitStack() as hooks:
        for layer in (one for one in model.modules() if isinstance(one, nn.Conv2d)):
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        features = model.train().features(images)
    logits = model.classify(features)
    if logits.shape != (len(images), model.task.outputs):
        raise ValueError(f"it gives {len(images)} images logits of the shape {tuple(logits.shape)}")
    if features.requires_grad:  # not through the head, which may start at zero
        (features * torch.randn_like(features)).sum().backward()
    for name, parameter in model.backbone.named_parameters():
        if parameter.grad is not None and not parameter.grad.isfinite().all():
            raise ValueError(f"the gradient of '{name}' is NaN or infinite")
    return max(patches)


def _side_seen(gradient: Tensor | None) -> int:
    """Up to the last row or column that counts. Without any gradient there is no telling."""
    if gradient is None or not gradient.any():
        return 1 << 30
    counts = gradient.ne(0).any(0).any(-1)
    return min(int(counts.any(axis).nonzero().max()) + 1 for axis in (0, 1))
