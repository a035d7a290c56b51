"""Images, stored as uint8 of shape (N, H, W, C)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.inputs.examples import Values
from fedmeadow.common.inputs.kind import Inputs

_PADDING = 4
_CHUNK_PIXELS = 1 << 17  # 128 images of 32 x 32


class Pixels(nn.Module):
    """(N, H, W, C) pixels from 0 to 255 to normalised (N, C, H, W), channels last in memory."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images.float() * self.scale + self.shift).permute(0, 3, 1, 2)


@dataclass
class Images(Inputs):
    size: int
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        self.chunk = max(_CHUNK_PIXELS // self.size**2, 16)

    def preprocessing(self) -> nn.Module:
        return Pixels(torch.tensor(self.mean), torch.tensor(self.std))

    def probes(self) -> Tensor:
        """A black image, a white one and noise."""
        shape = (self.size, self.size, self.channels)
        noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
        return torch.stack([torch.zeros_like(noise), torch.full_like(noise, 255), noise]).byte()

    def draw_augmentation(self, count: int, generator: torch.Generator) -> Tensor:
        return draw_crop_flips(count, generator)

    def augment(self, batch: Values, draws: Tensor) -> Tensor:
        assert isinstance(batch, Tensor)
        return crop_flip(batch, draws)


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
