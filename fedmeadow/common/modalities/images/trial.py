"""Tries a model of images that is not ours on one batch, before round 1."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fedmeadow.common.device import seeded
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.inputs import Networks
from fedmeadow.common.modalities.settings import library_of
from fedmeadow.common.notices import tell

_SMALLEST_PATCH = 4
_MOST_UNSEEN = 0.25  # of a side; pooling often loses a row or two


def try_one_batch(
    networks: Networks, architecture: str, body: nn.Module, head: nn.Module, strict: bool
) -> None:
    """Refuse a model that fails. One that sees only a part of an image is refused if `strict`."""
    channels, size, _ = networks.shape
    with seeded(0):
        images = torch.rand(4, size, size, channels).mul(255).requires_grad_()
        with networks.failures_named(architecture, " in training mode"):
            patch = _train_once(body, head, images)
        with networks.failures_named(architecture, " in evaluation mode"):
            if head(body.eval()(images[:1].detach())).shape != (1, head.out_features):
                raise ValueError("a batch of one image loses its first axis. Avoid squeeze()")
    seen = size if library_of(architecture) else _side_seen(images.grad)
    if patch and size % patch:
        seen = size - size % patch
        cure = f"Set data.image-size = {seen + patch}."
    elif seen <= (1 - _MOST_UNSEEN) * size:
        cure = "Set data.image-size to a multiple of its patches, or data.strict = false."
    else:
        return
    fault = f"model.name = '{architecture}' sees only {seen} of {size} pixels a side. {cure}"
    if strict:
        raise InputError(fault)
    tell(fault)


def _train_once(body: nn.Module, head: nn.Module, images: Tensor) -> int:
    """Return the side of the patches into which the model cuts an image, or 0."""
    patches = [0]

    def measure(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(layer, nn.Conv2d)
        side = layer.kernel_size[0]
        tiles = layer.stride == layer.kernel_size == (side, side) and layer.padding == (0, 0)
        sees_the_image = bool(inputs) and inputs[0].shape[2:] == images.shape[1:3]
        if tiles and sees_the_image and side >= _SMALLEST_PATCH:
            patches.append(side)

    with ExitStack() as hooks:
        for layer in body.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(measure))
        features = body.train()(images)
    logits = head(features)
    if logits.shape != (len(images), head.out_features):
        raise ValueError(f"it gives {len(images)} images logits of the shape {tuple(logits.shape)}")
    if features.requires_grad:  # not through the head, which may start at zero
        (features * torch.randn_like(features)).sum().backward()
    for name, parameter in body.get_submodule("backbone").named_parameters():
        if parameter.grad is not None and not parameter.grad.isfinite().all():
            raise ValueError(f"the gradient of '{name}' is NaN or infinite")
    return max(patches)


def _side_seen(gradient: Tensor | None) -> int:
    """Return the side up to the last row or column that counts, or any without a gradient."""
    if gradient is None or not gradient.any():
        return 1 << 30
    counts = gradient.ne(0).any(0).any(-1)
    return min(int(counts.any(axis).nonzero().max()) + 1 for axis in (0, 1))
