"""A client's examples of any kind: on the training device, or streamed to it in batches."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee

import torch
from torch import Tensor

from fedmeadow.common.arrays import Array
from fedmeadow.common.device import send

RESIDENT_BYTES = 1 << 30  # of examples on the device
_AHEAD = 2  # batches that are being read while one is in use

# Begins to read some rows, and returns the function that waits for their inputs. With a seed for
# each row, the user's own transforms change them at random.
Begin = Callable[[Array, Array | None], Callable[[], Array]]


@dataclass(frozen=True)
class Stream:
    """Inputs that are not held on the device. Only batches are ever read.

    Attributes:
        read: Returns the inputs of some rows of the source.
        rows: Its own rows of the source.
        device: Where batches go.
        begin: Reads in the background, if the source can.
        varies: Whether a user's own transforms change the inputs for training.
    """

    read: Callable[[Array], Array]
    rows: Array
    device: torch.device
    begin: Begin | None = None
    varies: bool = False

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
        starts = range(0, max(len(self), 1), size)
        return self.load_each(self.rows[start : start + size] for start in starts)

    def load(self, rows: Array) -> Tensor:
        """Return the inputs of these rows of the source, on the device."""
        return self._on_device(self.read(rows))

    def load_each(
        self, batches: Iterable[Array], generator: torch.Generator | None = None
    ) -> Iterator[Tensor]:
        """Yield the inputs of each batch of the source's rows, while the next ones are read."""
        begun: deque[Callable[[], Array]] = deque()
        for rows in batches:
            seeds = None
            if self.varies and generator is not None:
                seeds = torch.randint(2**62, (len(rows),), generator=generator).numpy()
            begun.append(self.begin(rows, seeds) if self.begin else partial(self.read, rows))
            if len(begun) > _AHEAD:
                yield self._on_device(begun.popleft()())
        while begun:
            yield self._on_device(begun.popleft()())

    def _on_device(self, inputs: Array) -> Tensor:
        return send(torch.from_numpy(inputs), self.device)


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
        features: Returns what a frozen backbone makes of the inputs, if that is kept.
    """

    inputs: Tensor | Stream
    labels: Tensor
    groups: Tensor | None = None
    features: Callable[[], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Examples":
        groups = None if self.groups is None else self.groups[index]
        of_all = self.features
        features = None if of_all is None else lambda: of_all()[index]
        return Examples(self.inputs[index], self.labels[index], groups, features)

    @property
    def device(self) -> torch.device:
        """The device that batches are on."""
        return self.labels.device

    @property
    def resident_bytes(self) -> int:
        """How much of the device's memory the inputs take."""
        return 0 if isinstance(self.inputs, Stream) else self.inputs.nbytes

    @property
    def varies(self) -> bool:
        """Whether a user's own transforms give training other inputs at each reading."""
        return isinstance(self.inputs, Stream) and self.inputs.varies

    def take(self, rows: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Return the inputs and the labels at these positions, on the device.

        Training passes a `generator`, which seeds the user's own transforms. If there are none,
        nothing is drawn from it.
        """
        return next(self.take_each([rows], generator))

    def take_each(
        self, batches: Iterable[Tensor], generator: torch.Generator | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what `take` gives for each batch of positions. A stream reads ahead.

        A stream's positions belong on the CPU, or else each batch waits for the device.
        """
        inputs = self.inputs
        if not isinstance(inputs, Stream):
            for rows in batches:
                rows = send(rows, self.device)
                yield inputs.index_select(0, rows), self.labels[rows]
            return
        to_read, to_label = tee(batches)
        source_rows = (inputs.rows[rows.cpu().numpy()] for rows in to_read)
        for loaded, rows in zip(inputs.load_each(source_rows, generator), to_label, strict=True):
            yield loaded, self.labels[send(rows, self.device)]


def load_examples(
    read: Callable[[Array], Array], rows: Array, labels: Array, device: torch.device
) -> Examples:
    """Return the examples of these rows: on the device, or streamed if they are too many."""
    empty = read(rows[:0])
    if len(rows) * math.prod(empty.shape[1:]) * empty.itemsize > RESIDENT_BYTES:
        inputs: Tensor | Stream = Stream(read, rows, device)
    else:
        inputs = send(torch.from_numpy(read(rows) if len(rows) else empty), device)
    return Examples(inputs, send(torch.from_numpy(labels), device))
