"""Images, stored as uint8 of shape (N, H, W, C)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedmeadow.common.config.data_table import Augmentation
from fedmeadow.common.inputs import augmentation
from fedmeadow.common.inputs.kind import Inputs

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

    def draw_augmentation(
        self, policy: Augmentation, count: int, generator: torch.Generator
    ) -> Tensor:
        return augmentation.draw(policy, count, generator)

    def augment(self, policy: Augmentation, batch: Tensor, draws: Tensor) -> Tensor:
        return augmentation.augment(policy, batch, draws)
