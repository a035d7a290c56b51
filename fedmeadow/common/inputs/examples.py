"""A client's examples of any kind: on the training device, or streamed to it in batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedmeadow.common.arrays import Array

RESIDENT_BYTES = 1 << 30  # of examples on the device

# Inputs on the device, a row an example. A kind of data may need several tensors, by name.
Values = Tensor | dict[str, Tensor]


@dataclass(frozen=True)
class Stream:
    """Inputs that are too large to hold. Only batches are ever read."""

    read: Callable[[Array], Array]
    rows: Array
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Tensor | Stream":
        """As a tensor's. A slice or a mask gives a stream again, and positions their inputs."""
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index])
        rows = self.rows[index.cpu().numpy()]
        return replace(self, rows=rows) if index.dtype == torch.bool else self.load(rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.read(self.rows[:0]).shape[1:]

    def split(self, size: int) -> Iterator[Tensor]:
        return (self.load(self.rows[at : at + size]) for at in range(0, max(len(self), 1), size))

    def load(self, rows: Array) -> Tensor:
        return torch.from_numpy(self.read(rows)).to(self.device)


def each(values: Values, change: Callable[[Tensor], Tensor]) -> Values:
    if isinstance(values, Tensor):
        return change(values)
    return {name: change(tensor) for name, tensor in values.items()}


def take(inputs: Values | Stream, rows: Tensor) -> Values:
    """The inputs at these positions, on the device."""
    if isinstance(inputs, Stream):
        return inputs.load(inputs.rows[rows.cpu().numpy()])
    return each(inputs, lambda tensor: tensor.index_select(0, rows))


def chunks(inputs: Values | Stream, size: int) -> Iterator[Values]:
    if not isinstance(inputs, dict):
        return iter(inputs.split(size))
    pieces = zip(*(tensor.split(size) for tensor in inputs.values()), strict=True)
    return (dict(zip(inputs, piece, strict=True)) for piece in pieces)


@dataclass(frozen=True)
class Examples:
    inputs: Values | Stream
    labels: Tensor
    # The number of each example's group, such as its patient. With None, each is its own.
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Examples":
        groups = None if self.groups is None else self.groups[index]
        if isinstance(self.inputs, Stream):
            return Examples(self.inputs[index], self.labels[index], groups)
        inputs = each(self.inputs, lambda tensor: tensor[index])
        return Examples(inputs, self.labels[index], groups)

    @property
    def device(self) -> torch.device:
        return self.labels.device

    @property
    def resident_bytes(self) -> int:
        if isinstance(self.inputs, dict):
            return sum(tensor.nbytes for tensor in self.inputs.values())
        return 0 if isinstance(self.inputs, Stream) else self.inputs.nbytes

    def take(self, rows: Tensor) -> tuple[Values, Tensor]:
        """The inputs and the labels at these positions, on the device."""
        rows = rows.to(self.device)
        return take(self.inputs, rows), self.labels[rows]


def load_examples(
    read: Callable[[Array], Array], rows: Array, labels: Array, device: torch.device
) -> Examples:
    """On the device, or streamed if they are too many."""
    empty = read(rows[:0])
    if len(rows) * math.prod(empty.shape[1:]) * empty.itemsize > RESIDENT_BYTES:
        inputs: Tensor | Stream = Stream(read, rows, device)
    else:
        inputs = torch.from_numpy(read(rows) if len(rows) else empty).to(device)
    return Examples(inputs, torch.from_numpy(labels).to(device))
