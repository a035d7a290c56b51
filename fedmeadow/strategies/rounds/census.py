"""The totals that are taken once, before round 1: the clients' counts, and the target's unit."""

import math

import numpy as np

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.handshake import ClassCounts
from fedmeadow.common.protocol.messages import QueryRequest
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.scoring import whole_counts
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.channel.base import ArraySum
from fedmeadow.strategies.channel.participation import MissingAnswersError, TooFewRepliesError
from fedmeadow.strategies.rounds.context import RoundContext

# Questions that no method asks, and that need no model.
COUNTS = "class counts"
UNITS = "units"


class CensusSum(ArraySum):
    """A total of everyone. It is never taken twice, since the difference would be one client's."""

    needs_everyone = True

    def check(self, answer: Arrays, client: str | None) -> None:
        """Raise ValueError for counts that are negative, or for sums that are not whole."""
        for name, array in answer.items():
            whole_counts(np.abs(array) if name == UNITS else array)


def pool_counts(context: RoundContext) -> ClassCounts:
    """Return all clients' counts together. Later totals are held against them."""
    cells = len(context.federation.task.cells)
    shapes: Shapes = dict.fromkeys(ClassCounts.model_fields, (cells,))
    total = _total(context, "the counts of examples", COUNTS, shapes)
    by_split = {
        split: {cell: round(count) for cell, count in enumerate(counts.tolist()) if count}
        for split, counts in total.items()
    }
    return ClassCounts(**by_split)


def count_unit_sums(task: Task) -> int:
    """Return how many sums the task needs to know its target's unit. Classes need none."""
    return len(task.unit_sums(np.zeros(0, np.float32), np.zeros(0, np.int64)))


def agree_on_units(context: RoundContext) -> tuple[float, float]:
    """Return the centre and the scale of the target, from all clients' training examples."""
    task = context.federation.task
    title = "the unit of the target"
    total = _total(context, title, UNITS, {UNITS: (count_unit_sums(task),)})
    centre, scale = task.units_from(total[UNITS])
    if not (math.isfinite(centre) and 0 < scale < math.inf):
        raise RunError(f"The clients' sums for {title} are impossible.")
    return float(centre), float(scale)


def _total(context: RoundContext, title: str, question: str, shapes: Shapes) -> Arrays:
    clients = context.clients()
    requests = dict.fromkeys(clients.values(), QueryRequest(model={}, question=question))
    try:
        total, _ = context.channels.run.carry(CensusSum(title, clients, requests, shapes))
    except MissingAnswersError as error:
        raise TooFewRepliesError(
            f"The sum for {title} needs every client. {list_failures(error.failures)}."
        ) from None
    return total
