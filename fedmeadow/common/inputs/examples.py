"""Examples held on the training device, and their batched augmentation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array

RESIDENT_BYTES = 1 << 30  # of images on the device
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


@dataclass(frozen=True)
class Streamed:
    """Stands in for a tensor of images that is too large to hold: only batches are ever read."""

    read: Callable[[Array], Array]
    rows: Array
    device: torch.device
    nbytes = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Tensor | Streamed":
        """A slice or a mask gives a stream again; positions give their images."""
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index])
        rows = self.rows[index.cpu().numpy()]
        return replace(self, rows=rows) if index.dtype == torch.bool else self._load(rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.read(self.rows[:0]).shape[1:]

    def index_select(self, _dimension: int, index: Tensor) -> "Tensor | Streamed":
        return self[index]

    def split(self, size: int) -> Iterator[Tensor]:
        return (self._load(self.rows[at : at + size]) for at in range(0, max(len(self), 1), size))

    def _load(self, rows: Array) -> Tensor:
        return torch.from_numpy(self.read(rows)).to(self.device)


def load_examples(
    read: Callable[[Array], Array], rows: Array, labels: Array, device: torch.device
) -> Examples:
    """On the device, or streamed if they are too many."""
    stream = Streamed(read, rows, device)
    streams = math.prod(stream.shape) > RESIDENT_BYTES
    inputs = cast(Tensor, stream) if streams else torch.from_numpy(read(rows)).to(device)
    return Examples(inputs, torch.from_numpy(labels).to(device))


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
