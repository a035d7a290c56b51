"""Under `privacy.secure`, the clients' counts of classes reach the server as one total."""

from fedmeadow.common.protocol.handshake import ClassCounts
from fedmeadow.common.protocol.messages import QueryRequest
from fedmeadow.common.tasks.scoring import whole_counts
from fedmeadow.common.text import list_failures
from fedmeadow.server.grids.packing import PackingGrid
from fedmeadow.strategies.aggregation.summands import CENSUS
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.exchange import MissingAnswersError, TooFewRepliesError
from fedmeadow.strategies.rounds.secure_sum import impossible, secure_sum

_TASK = "the counts of classes"


def take_census(clients: PackingGrid) -> ClassCounts:
    """Of everyone. Later totals are held against it, to tell which classes they lack."""
    context = RoundContext([], clients, timeout=clients.deadline)
    names = clients.client_names()
    shapes = dict.fromkeys(ClassCounts.model_fields, (len(clients.roster.model.cells),))
    requests = dict.fromkeys(names.values(), QueryRequest(model={}, question=CENSUS))
    try:
        total, _ = secure_sum(context, _TASK, names, requests, {**shapes}, of_all=True)
    except MissingAnswersError as error:
        raise TooFewRepliesError(
            f"The secure sum for {_TASK} needs every client. {list_failures(error.failures)}."
        ) from None
    try:
        dense = {split: whole_counts(own).tolist() for split, own in total.items()}
        return ClassCounts(
            **{k: {c: n for c, n in enumerate(own) if n} for k, own in dense.items()}
        )
    except ValueError as error:
        raise impossible(_TASK, error) from None
