"""A node adds up its own clients' deltas, with the server's checks and the server's reducer."""

from flwr.app import ArrayRecord, RecordDict

from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.codec import encode_partial_sum
from fedmeadow.common.protocol.contribution import Contribution, Delta
from fedmeadow.strategies.aggregation.checks import DeltaCheck, check_training_metrics
from fedmeadow.strategies.aggregation.mean import Mean


class NodeSum:
    def __init__(self, first: Delta, received: ArrayRecord) -> None:
        expected = first.layout.unfrozen(first.origin)
        self._check, self._mean = DeltaCheck(expected, first.layout, ours=True), Mean(first.layout)
        self._size = sum(len(received[name].data) for name in expected)
        self._replies: dict[str, RecordDict] = {}

    def add(self, contribution: Contribution, reply: RecordDict) -> RecordDict:
        """Returns `reply`, which lacks the delta, and which `attach` completes."""
        try:
            check_training_metrics(contribution.metrics)
            self._check(contribution)
        except ValueError as error:
            raise RunError(str(error)) from None  # in the words that the server would use
        self._mean.add(contribution)
        self._replies[contribution.client] = reply
        return reply

    def attach(self) -> None:
        """A pack holds a record once, however many replies share it."""
        records = encode_partial_sum(list(self._replies), self._mean.export(), self._size)
        for reply in self._replies.values():
            reply.update(records)
