"""A node adds up its own clients' deltas where they trained, with the server's checks."""

from collections.abc import Mapping

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from fedmeadow.common.arrays import Arrays, Role, nest
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.common.protocol.codec import encode_partial_sum
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.training.device_sum import DeviceSum
from fedmeadow.strategies.aggregation.checks import DeltaCheck, check_training_metrics
from fedmeadow.strategies.aggregation.mean import COUNTERS


class NodeSum:
    """The weighted sum of one pack's deltas, in the form that `Mean.merge` takes."""

    def __init__(self, received: ArrayRecord) -> None:
        self._received = received
        self._origin = Arrays()
        self._check: DeltaCheck | None = None
        self._sum = DeviceSum()
        self._counters: dict[str, Tensor] = {}
        self._replies: dict[str, RecordDict] = {}

    def add(self, contribution: Contribution, trained: Mapping[str, Tensor] | None) -> None:
        """Check a delta and add it. `trained` stands in for its arrays, and stays on its device."""
        delta = contribution.delta
        if self._check is None:
            self._origin = delta.layout.unfrozen(delta.origin)
            self._check = DeltaCheck(self._origin, delta.layout, knows_roles=True)
        try:
            check_training_metrics(contribution.metrics)
            if trained is None:
                self._check(delta, contribution.samples)
                trained = to_tensors(delta.trained)
            ranges = self._sum.ranges(trained)
            shapes = {name: tuple(tensor.shape) for name, tensor in trained.items()}
            self._check.of_ranges(shapes, ranges, contribution.samples)
        except ValueError as error:
            raise RunError(str(error)) from None  # in the words that the server would use
        for name, tensor in trained.items():
            if delta.layout[name] is Role.COUNTER:
                self._counters[name] = torch.maximum(tensor, self._counters.get(name, tensor))
            else:
                self._sum.add(name, tensor, self._origin[name], contribution.samples, ranges[name])

    def cover(self, client: str, reply: RecordDict) -> RecordDict:
        """Return `reply`, which lacks the delta until `attach` completes it."""
        self._replies[client] = reply
        return reply

    def attach(self) -> None:
        """Put the sum into each covered reply. A pack holds a shared record only once."""
        highest = to_arrays({name: count.long() for name, count in self._counters.items()})
        moved = {
            name: count - self._origin[name].astype("int64") for name, count in highest.items()
        }
        size = sum(len(self._received[name].data) for name in self._origin)
        words = self._sum.words() | nest(COUNTERS, moved)
        records = encode_partial_sum(list(self._replies), words, size)
        for reply in self._replies.values():
            reply.update(records)
