"""Examples held on the training device, and their batched augmentation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_PADDING = 4


@dataclass(frozen=True)
class Examples:
    """uint8 images as (N, H, W, C), or feature vectors as (N, D), with their labels."""

    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Examples":
        return Examples(self.inputs[index], self.labels[index])

    @property
    def device(self) -> torch.device:
        return self.inputs.device


def draw_crop_flips(count: int, generator: torch.Generator) -> Tensor:
    """For each example a row offset, a column offset and whether to mirror it."""
    offsets = torch.randint(2 * _PADDING + 1, (count, 2), generator=generator)
    return torch.cat([offsets, torch.randint(2, (count, 1), generator=generator)], dim=1)


def crop_flip(images: Tensor, draws: Tensor) -> Tensor:
    """Pad with black, then crop and mirror every image its own way in one gather."""
    count, height, width, _ = images.shape
    padded = F.pad(images, (0, 0, _PADDING, _PADDING, _PADDING, _PADDING))
    across = torch.arange(width, device=images.device)
    rows = draws[:, :1] + torch.arange(height, device=images.device)
    columns = draws[:, 1:2] + torch.where(draws[:, 2:] == 1, across.flip(0), across)
    image = torch.arange(count, device=images.device)
    return padded[image[:, None, None], rows[:, :, None], columns[:, None, :]]
