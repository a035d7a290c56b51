"""A client's examples of any kind: on the training device, or streamed to it in batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedmeadow.common.arrays import Array

RESIDENT_BYTES = 1 << 30  # of examples on the device


@dataclass(frozen=True)
class Stream:
    """Inputs that are too large to hold. Only batches are ever read."""

    read: Callable[[Array], Array]
    rows: Array
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Tensor | Stream":
        """Index as a tensor does. A slice or a mask gives a stream, and positions their inputs."""
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index])
        rows = self.rows[index.cpu().numpy()]
        return replace(self, rows=rows) if index.dtype == torch.bool else self.load(rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor that would hold all inputs."""
        return len(self), *self.read(self.rows[:0]).shape[1:]

    def split(self, size: int) -> Iterator[Tensor]:
        """Yield the inputs in batches, as `Tensor.split` does."""
        for start in range(0, max(len(self), 1), size):
            yield self.load(self.rows[start : start + size])

    def load(self, rows: Array) -> Tensor:
        """Return the inputs of these rows of the source, on the device."""
        return torch.from_numpy(self.read(rows)).to(self.device)


def take(inputs: Tensor | Stream, rows: Tensor) -> Tensor:
    """Return the inputs at these positions, on the device."""
    if isinstance(inputs, Stream):
        return inputs.load(inputs.rows[rows.cpu().numpy()])
    return inputs.index_select(0, rows)


@dataclass(frozen=True)
class Examples:
    """Inputs as their modality stores them, with their targets.

    Attributes:
        inputs: A row an example.
        labels: The targets, on the device.
        groups: The number of each example's group, such as its patient. With None, each example
            is a group by itself.
    """

    inputs: Tensor | Stream
    labels: Tensor
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Examples":
        groups = None if self.groups is None else self.groups[index]
        return Examples(self.inputs[index], self.labels[index], groups)

    @property
    def device(self) -> torch.device:
        """The device that batches are on."""
        return self.labels.device

    @property
    def resident_bytes(self) -> int:
        """How much of the device's memory the inputs take."""
        return 0 if isinstance(self.inputs, Stream) else self.inputs.nbytes

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs and the labels at these positions, on the device."""
        rows = rows.to(self.device)
        return take(self.inputs, rows), self.labels[rows]


def load_examples(
    read: Callable[[Array], Array], rows: Array, labels: Array, device: torch.device
) -> Examples:
    """Return the examples of these rows: on the device, or streamed if they are too many."""
    empty = read(rows[:0])
    if len(rows) * math.prod(empty.shape[1:]) * empty.itemsize > RESIDENT_BYTES:
        inputs: Tensor | Stream = Stream(read, rows, device)
    else:
        inputs = torch.from_numpy(read(rows) if len(rows) else empty).to(device)
    return Examples(inputs, torch.from_numpy(labels).to(device))
