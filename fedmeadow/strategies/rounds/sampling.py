"""Which clients take part in a round."""

import heapq
import math
from collections.abc import Collection
from dataclasses import dataclass

from fedmeadow.common.errors import InputError
from fedmeadow.common.privacy import budget
from fedmeadow.common.seeds import seeds_by_name
from fedmeadow.strategies.channel.clients import Names


@dataclass(frozen=True)
class Sampling:
    """A lottery by name, so that node ids and the order of joining do not matter.

    Under a privacy budget the clients `take_turns` instead, since a public lottery hides nobody.
    """

    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_available_nodes: int = 2
    seed: int = 0
    takes_turns: bool = False
    min_train_nodes: int = 1
    min_evaluate_nodes: int = 1

    def __post_init__(self) -> None:
        train = self.fraction_train
        evaluate = self.fraction_evaluate
        if not 0 < train <= 1:
            raise InputError(f"fraction_train = {train}: it must be above 0, at most 1.")
        if not 0 <= evaluate <= 1:
            raise InputError(f"fraction_evaluate = {evaluate}: it must be from 0 to 1.")

    @property
    def fewest_clients(self) -> int:
        """How many clients there must be for the smallest cohort and the smallest evaluation."""
        return max(self.min_train_nodes, self.min_evaluate_nodes if self.fraction_evaluate else 0)

    @property
    def nodes_to_await(self) -> int:
        """How many nodes of a user's own ClientApp must be there before any is drawn."""
        return max(self.min_available_nodes, self.fewest_clients)

    def cohort_size(self, clients: int) -> int:
        """Return how many of that many clients train in a round."""
        if self.takes_turns:
            return budget.cohort_size(self.fraction_train, clients)
        return _share_of(clients, self.fraction_train, self.min_train_nodes)

    def cohort(self, number: int, names: Names, absent: Collection[str]) -> tuple[Names, list[str]]:
        """Return the clients that train in a round, and the absent ones whose places they took."""
        size = self.cohort_size(len(names))
        if self.takes_turns:
            return self._in_turn(number, names, size), []
        cohort = self._draw(names, size, absent, "cohort", number)
        unbroken = self._draw(names, size, (), "cohort", number) if absent else {}
        return cohort, sorted(name for node, name in unbroken.items() if node not in cohort)

    def evaluators(self, number: int, names: Names) -> Names:
        """Return the clients that score a round's model."""
        size = _share_of(len(names), self.fraction_evaluate, self.min_evaluate_nodes)
        return self._draw(names, size, (), "evaluate", number)

    def _in_turn(self, number: int, names: Names, size: int) -> Names:
        """Nobody stands in for an absent client, since that would be a turn too many."""
        ticket = seeds_by_name(self.seed, "turns")
        queue = sorted(names, key=lambda node: ticket(names[node]))
        drawn = (queue[place % len(queue)] for place in range((number - 1) * size, number * size))
        return {node: names[node] for node in drawn}

    def _draw(self, names: Names, size: int, absent: Collection[str], *purpose: str | int) -> Names:
        ticket = seeds_by_name(self.seed, *purpose)

        def rank(node: int) -> tuple[bool, int]:
            return names[node] in absent, ticket(names[node])

        return {node: names[node] for node in heapq.nsmallest(size, names, rank)}


@dataclass(frozen=True)
class Drawn(Sampling):
    """The `nodes` that someone else's Strategy has drawn for one exchange."""

    nodes: frozenset[int] = frozenset()

    def cohort_size(self, clients: int) -> int:
        return len(self.nodes)

    def cohort(self, number: int, names: Names, absent: Collection[str]) -> tuple[Names, list[str]]:
        return self.evaluators(number, names), []

    def evaluators(self, number: int, names: Names) -> Names:
        return {node: name for node, name in names.items() if node in self.nodes}


def _share_of(clients: int, fraction: float, fewest: int) -> int:
    return max(math.floor(fraction * clients + 0.5), fewest, 1) if fraction else 0
