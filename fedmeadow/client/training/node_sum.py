"""A node adds up its own clients' deltas where they trained, with the server's checks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from fedmeadow.common.arrays import Arrays, Role, check_shapes, nest, shapes_of
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import encode_partial_sum, encode_reply
from fedmeadow.common.protocol.contribution import Delta
from fedmeadow.common.protocol.messages import TrainReply
from fedmeadow.common.training.device_sum import DeviceSum, Ranges, Rows
from fedmeadow.common.training.plan import TRAIN_LOSS
from fedmeadow.strategies.aggregation.checks import DeltaCheck, check_training_metrics
from fedmeadow.strategies.aggregation.mean import COUNTERS

_WAITING_BYTES = 1 << 29  # of trained models on a GPU, until they are checked and added


@dataclass(frozen=True)
class _Waiting:
    """A reply whose model is in one of the sum's rows, and whose loss may be on the device."""

    reply: TrainReply
    loss: Tensor


class NodeSum:
    """The weighted sum of one pack's deltas, in the form that `Mean.merge` takes.

    A GPU is asked for the losses and the ranges of many clients at once, so their replies are
    known only at the end.

    Args:
        received: The model that the pack's clients were sent.
        clients: How many the pack has.
    """

    def __init__(self, received: ArrayRecord, clients: int) -> None:
        self._received = received
        self._clients = clients
        self._rows: _PackRows | None = None
        self._waiting: list[_Waiting] = []
        self._accepted: dict[str, TrainReply] = {}
        self._refused: dict[str, Exception] = {}
        self._added: list[str] = []
        self._failure: Exception | None = None  # after which the sum may hold part of a model

    def add(self, reply: TrainReply, trained: Mapping[str, Tensor] | None, loss: Tensor) -> None:
        """Take a client's reply.

        Args:
            reply: Without `trained`, it holds the delta.
            trained: It stands in for the delta's arrays, and stays on its device.
            loss: The training loss, unless the reply's metrics have one.
        """
        contribution = reply.contribution
        delta = contribution.delta
        origin = delta.layout.unfrozen(delta.origin)
        try:
            if trained is None:
                DeltaCheck(origin, delta.layout, knows_roles=True)(delta, contribution.samples)
                trained = to_tensors(delta.trained)
            shapes = {name: tuple(tensor.shape) for name, tensor in trained.items()}
            check_shapes(shapes, shapes_of(origin))
        except ValueError as error:
            raise RunError(str(error)) from None  # in the words that the server would use
        self._rows = self._rows or _PackRows(delta, trained, self._clients)
        self._rows.put(len(self._waiting), trained)
        emptied = replace(contribution, delta=replace(delta, trained={}))
        self._waiting.append(_Waiting(replace(reply, contribution=emptied), loss))
        self._added.append(contribution.client)
        if len(self._waiting) == self._rows.count:
            self._settle(self._rows)

    def replies(self) -> dict[str, RecordDict | Exception]:
        """Return each added client's error, or its reply. A pack holds their shared sum once."""
        if self._rows is None:
            return {}
        if self._waiting:
            self._settle(self._rows)
        if self._failure:
            return dict.fromkeys(self._added, self._failure)
        size = wire.listed_bytes({name: self._received[name] for name in self._rows.check.expected})
        shared = encode_partial_sum(list(self._accepted), self._rows.words(), size)
        replies = {client: encode_reply(reply) for client, reply in self._accepted.items()}
        for reply in replies.values():
            reply.update(shared)
        return {**replies, **self._refused}

    def _settle(self, rows: "_PackRows") -> None:
        waiting = self._waiting
        self._waiting = []
        try:
            self._check_and_add(rows, waiting)
        except Exception as error:  # such as a lack of memory
            self._failure = error

    def _check_and_add(self, rows: "_PackRows", waiting: list[_Waiting]) -> None:
        """Check the waiting clients, and add those that pass."""
        losses = torch.stack([each.loss for each in waiting]).tolist()
        ranges = rows.ranges(len(waiting))
        shapes = shapes_of(rows.check.expected)
        weights: list[float | None] = []
        for each, loss, its_ranges in zip(waiting, losses, ranges, strict=True):
            contribution = each.reply.contribution
            metrics = {TRAIN_LOSS: loss, **contribution.metrics}
            try:
                check_training_metrics(metrics)
                rows.check.of_ranges(shapes, its_ranges, contribution.samples)
            except ValueError as error:
                self._refused[contribution.client] = RunError(str(error))
                weights.append(None)
                continue
            whole = replace(contribution, metrics=metrics)
            self._accepted[contribution.client] = replace(each.reply, contribution=whole)
            weights.append(contribution.samples)
        rows.add(weights, ranges)


class _PackRows:
    """The models that wait, and the total of those that have passed. Counters take the maximum."""

    def __init__(self, delta: Delta, like: Mapping[str, Tensor], clients: int) -> None:
        origin = delta.layout.unfrozen(delta.origin)
        self.check = DeltaCheck(origin, delta.layout, knows_roles=True)
        counters = delta.layout.select(like, Role.COUNTER)
        summed = {name: tensor for name, tensor in like.items() if name not in counters}
        self.count = 1  # a CPU never waits, and adds a model while that is in its cache
        if any(tensor.is_cuda for tensor in like.values()):
            model_bytes = sum(tensor.nbytes for tensor in like.values())
            self.count = max(min(clients, _WAITING_BYTES // model_bytes), 1)
        self._sum = DeviceSum(summed, origin, self.count)
        self._counters = Rows(counters, self.count, torch.int64)
        self._highest: Tensor | None = None

    def put(self, row: int, tensors: Mapping[str, Tensor]) -> None:
        """Copy a client's tensors into a row."""
        self._sum.rows.put(row, tensors)
        self._counters.put(row, tensors)

    def ranges(self, count: int) -> list[Ranges]:
        """Return the ranges of each of the first rows' tensors."""
        pairs = zip(self._sum.rows.ranges(count), self._counters.ranges(count), strict=True)
        return [summed | counters for summed, counters in pairs]

    def add(self, weights: list[float | None], ranges: list[Ranges]) -> None:
        """Add the first rows, but for those without a weight."""
        passed = [row for row, weight in enumerate(weights) if weight is not None]
        if not passed:
            return
        ends = [ranges[row][name] for row in passed for name in self._sum.rows.columns]
        self._sum.add([weight or 0 for weight in weights], np.abs(ends).max(initial=0))
        counts = [self._counters.table[row] for row in passed]
        earlier = [] if self._highest is None else [self._highest]
        self._highest = torch.stack([*counts, *earlier]).amax(0)

    def words(self) -> Arrays:
        """End the sum, and return its words with how far each counter has moved."""
        highest = {} if self._highest is None else to_arrays(self._counters.views(self._highest))
        origin = self.check.expected
        moved = {name: count - origin[name].astype("int64") for name, count in highest.items()}
        return self._sum.words() | nest(COUNTERS, moved)
