"""Classifiers that are built without data: the simplex ETF, and FedLoGe's sparse one (SSE-C)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.errors import InputError

_MASK_DRAWS = 1000


def simplex(classes: int, width: int, generator: torch.Generator) -> Tensor:
    """Return unit rows at the largest equal angle, or random ones if `width` is too small."""
    noise = torch.randn(width, classes, generator=generator)
    if width < classes:
        return F.normalize(noise.T)
    basis, _ = torch.linalg.qr(noise)
    centring = torch.eye(classes) - 1 / classes
    frame: Tensor = math.sqrt(classes / (classes - 1)) * centring @ basis.T
    return frame


def nearest_angles(frame: Tensor) -> Tensor:
    """Return each row's angle to the closest other row."""
    directions = F.normalize(frame, eps=1e-12)
    cosines = directions @ directions.T - 2 * torch.eye(len(frame))
    return cosines.amax(1).clamp(-0.99999, 0.99999).acos()


def sparse_frame(
    classes: int, width: int, norm: float, sparsity: float, steps: int, generator: torch.Generator
) -> Tensor:
    """Mask a simplex, then spread its rows apart again and bring them to length `norm`."""
    start = simplex(classes, width, generator)
    kept = _draw_mask(classes, width, sparsity, generator)
    # Adam's steps have a fixed size, too small to spread long rows. Those are built short.
    built = min(norm, 2 * math.sqrt(width / 512))
    frame = (start * kept).requires_grad_()
    optimiser = torch.optim.Adam([frame], lr=1e-4, fused=True)
    for _ in range(steps):
        loss = (frame.norm(dim=1) - built).square().sum() - nearest_angles(frame).mean()
        frame.grad = torch.autograd.grad(loss, frame)[0] * kept
        optimiser.step()
    return frame.detach() * (norm / built)


def _draw_mask(classes: int, width: int, sparsity: float, generator: torch.Generator) -> Tensor:
    for _ in range(_MASK_DRAWS):
        ranks = torch.randperm(classes * width, generator=generator).reshape(classes, width)
        kept = ranks >= math.floor(sparsity * classes * width + 1e-9)
        if kept.sum(1).min() >= 2:
            return kept
    raise InputError(
        f"fedloge.sparsity = {sparsity} leaves some class fewer than 2 of the {width} features. "
        "Lower it."
    )
