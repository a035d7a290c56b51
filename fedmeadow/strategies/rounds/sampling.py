"""Which clients take part in a round."""

import heapq
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedmeadow.common.errors import InputError
from fedmeadow.common.privacy.budget import cohort_size
from fedmeadow.common.seeds import seeds_by_name

Names = Mapping[int, str]  # clients, by node id


@dataclass(frozen=True)
class Sampling:
    """A lottery by name, so node ids and the order of joining do not matter."""

    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_available_nodes: int = 2
    seed: int = 0
    # In place of the lottery, which is public and so hides nobody, for a privacy budget.
    takes_turns: bool = False

    def __post_init__(self) -> None:
        train = self.fraction_train
        evaluate = self.fraction_evaluate
        if not 0 < train <= 1:
            raise InputError(f"fraction_train = {train}: it must be above 0, at most 1.")
        if not 0 <= evaluate <= 1:
            raise InputError(f"fraction_evaluate = {evaluate}: it must be from 0 to 1.")

    def cohort(self, number: int, names: Names, absent: Collection[str]) -> tuple[Names, list[str]]:
        """The clients that train, and the absent ones whose places they took."""
        if self.takes_turns:
            return self._in_turn(number, names), []
        cohort = self._draw(names, self.fraction_train, absent, "cohort", number)
        unbroken = self._draw(names, self.fraction_train, (), "cohort", number) if absent else {}
        return cohort, sorted(name for node, name in unbroken.items() if node not in cohort)

    def evaluators(self, number: int, names: Names) -> Names:
        return self._draw(names, self.fraction_evaluate, (), "evaluate", number)

    def _in_turn(self, number: int, names: Names) -> Names:
        """Nobody stands in for an absent client, since that would be a turn too many."""
        size = cohort_size(self.fraction_train, len(names))
        ticket = seeds_by_name(self.seed, "turns")
        queue = sorted(names, key=lambda node: ticket(names[node]))
        drawn = (queue[place % len(queue)] for place in range((number - 1) * size, number * size))
        return {node: names[node] for node in drawn}

    def _draw(
        self, names: Names, fraction: float, absent: Collection[str], *purpose: str | int
    ) -> Names:
        ticket = seeds_by_name(self.seed, *purpose)
        size = max(math.floor(fraction * len(names) + 0.5), 1) if fraction else 0
        drawn = heapq.nsmallest(size, names, lambda n: (names[n] in absent, ticket(names[n])))
        return {node: names[node] for node in drawn}
