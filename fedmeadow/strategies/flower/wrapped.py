"""One of Flower's Strategies inside a method of ours that changes training.

The method makes the messages and aggregates their replies. The wrapped Strategy draws the nodes,
adds its config, and takes its server step from that aggregate.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi, Strategy

from fedmeadow.common.arrays import Arrays, Layout, Role
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RecordKeys

# Each of these reads the replies only through their mean, so another aggregate can take its place.
_STEPS_FROM_A_MEAN = {
    kind.aggregate_train for kind in (FedAvg, FedAvgM, FedAdam, FedYogi, FedAdagrad)
}


def has_own_start(strategy: Strategy) -> bool:
    """Say whether a Strategy has a round loop of its own, as one that saves checkpoints may."""
    return type(strategy).start is not Strategy.start


def check_can_wrap(method: str, strategy: Strategy) -> None:
    """Raise InputError if the Strategy does more in its rounds than a mean and a step."""
    name = type(strategy).__name__
    cure = "To save or log each round's model, give `start` an `evaluate_fn` that does so."
    if type(strategy).aggregate_train not in _STEPS_FROM_A_MEAN:
        raise InputError(
            f"'{method}' aggregates the replies itself, so it cannot wrap {name}, which has its "
            "own rule in `aggregate_train`. It can wrap FedAvg, FedProx, FedAvgM, FedAdam, "
            f"FedYogi and FedAdagrad, and their subclasses that leave that method as it is. {cure}"
        )
    if has_own_start(strategy):
        raise InputError(
            f"'{method}' runs the rounds itself, so it cannot wrap {name}, which has its own "
            f"`start`. {cure}"
        )


class Invitation:
    """The messages that a wrapped Strategy would have sent, with these `arrays` in them."""

    def __init__(self, messages: Iterable[Message], arrays: ArrayRecord, keys: RecordKeys) -> None:
        self._keys = keys
        self._contents = {message.metadata.dst_node_id: message.content for message in messages}
        for content in self._contents.values():
            sent = content.get(keys.arrays)
            if sent is not arrays and sent != arrays:
                raise InputError(
                    "The wrapped Strategy changes the model that it sends, and our method would "
                    "send its own in that place. Let it change only the config and the nodes."
                )

    @property
    def nodes(self) -> frozenset[int]:
        """The nodes that the Strategy has drawn."""
        return frozenset(self._contents)

    def added_to(self, messages: list[Message]) -> list[Message]:
        """Return our messages, each with what the Strategy had for its node."""
        key = self._keys.config
        for message in messages:
            theirs = self._contents[message.metadata.dst_node_id]
            ours = message.content
            config = {**theirs.config_records.get(key, {}), **ours.config_records[key]}
            message.content = RecordDict({**theirs, **ours, key: ConfigRecord(config)})
        return messages


def server_step(
    strategy: Strategy, number: int, aggregate: Arrays, layout: Layout, replies: Sequence[Message]
) -> tuple[Arrays, MetricRecord | None]:
    """Return the model after the Strategy's step towards `aggregate`, and its metrics.

    It is shown the `replies` with that aggregate in place of each client's model.
    """
    # In double precision, the mean of these copies is the aggregate again.
    record = wire.to_record({name: array.astype(np.float64) for name, array in aggregate.items()})
    shown = list(map(copy, replies))
    for reply in shown:
        reply.content = RecordDict({wire.ARRAYS: record, **reply.content.metric_records})
    result, metrics = strategy.aggregate_train(number, shown)
    stepped = wire.view_record(cast(ArrayRecord, result))
    # Only trainable arrays take the step, which could drive a variance below zero.
    trainable = layout.select(aggregate, Role.TRAINABLE)
    moved = {name: stepped[name].astype(array.dtype) for name, array in trainable.items()}
    return aggregate | moved, metrics
