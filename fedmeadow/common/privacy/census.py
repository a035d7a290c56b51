"""What the server knows of the clients' counts of examples: each one's, their total, or nothing.

Examples are counted by the cells of the task, such as its classes.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array, Shapes
from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol.handshake import ClassCounts
from fedmeadow.common.text import some

HELD = "held"  # beside a secure sum of answers: the training examples behind it, by cell


@dataclass(frozen=True)
class Census:
    """Each client has announced its counts, and its replies are held against them.

    Attributes:
        cells: The names of the task's cells.
        clients: Those that have training examples.
        idle: The others, who are never asked for anything.
        counts: By client. Only a site that is absent as a checkpoint of format 1 resumes has none.
        pooled: All clients' counts together, where a secure sum gave only those.
    """

    cells: tuple[str, ...] = ()
    clients: Collection[str] = ()
    idle: Collection[str] = ()
    counts: Mapping[str, ClassCounts] = field(default_factory=dict)
    pooled: ClassCounts | None = None

    def total(self, split: str) -> Array:
        """Return all clients' examples in each cell of a split."""
        return self.held_by(self.clients, split)

    def held_by(self, clients: Iterable[str], split: str, reported: Array | None = None) -> Array:
        """Return these clients' examples in each cell. A secure sum may have `reported` them."""
        return self._add_up((self.counts[name] for name in clients if name in self.counts), split)

    def announced(self, clients: Iterable[str]) -> dict[str, Array]:
        """Return the training examples in each cell, for those of the clients that gave them."""
        cells = len(self.cells)
        return {
            name: self.counts[name].dense_train(cells) for name in clients if name in self.counts
        }

    def for_method(self, method: str, clients: Iterable[str]) -> dict[str, Array]:
        """Return `announced` for a method that cannot do without it, or raise InputError."""
        self.check_is_taken(method)
        return self.announced(clients)

    def check_is_taken(self, method: str) -> None:
        """Raise InputError if a method that needs counts has clients of which none can be had."""

    def lost_cells(
        self,
        present: Iterable[str],
        missing: Iterable[str],
        split: str,
        least: int = 1,
        reported: Array | None = None,
    ) -> list[str]:
        """Return the cells in which only `missing` clients hold `least` examples or more.

        A secure sum may have `reported` the examples of those that are `present`.
        """
        lost: set[int] = set()
        for client in missing:
            is_known = client in self.counts
            lost.update(
                self._cells_of(client, split, least) if is_known else range(len(self.cells))
            )
        for client in self.counts.keys() & present:
            lost.difference_update(self._cells_of(client, split, least))
        return [self.cells[cell] for cell in sorted(lost)]

    def in_words(self, cells: Iterable[str]) -> str:
        """Return what a message calls these cells. A task without classes has just one."""
        return f"classes {some(cells, 10)}" if len(self.cells) > 1 else "examples"

    def never_scored(self) -> dict[str, str]:
        """Return the clients that may have test examples but are never asked, with the reason."""
        return {
            name: "it has test examples, but no training examples"
            for name, counts in self.counts.items()
            if counts.test and not counts.train
        }

    def uncounted(self) -> list[str]:
        """Return the clients that the totals leave out."""
        return sorted(name for name in self.clients if name not in self.counts)

    @cached_property
    def most_scored(self) -> float:
        """The most answers that one client gives on its test and validation examples."""
        sizes = (
            sum(counts.test.values()) + sum(counts.validation.values())
            for counts in self.counts.values()
        )
        return max(sizes, default=0)

    def beside_answers(self) -> Shapes:
        """Return what clients add to a secure sum of answers, for the server to check it by."""
        return {}

    def _cells_of(self, client: str, split: str, least: int) -> list[int]:
        counts = getattr(self.counts[client], split)
        return [cell for cell, count in counts.items() if count >= least]

    def _add_up(self, announced: Iterable[ClassCounts], split: str) -> Array:
        totals = [0] * len(self.cells)
        for counts in announced:
            for cell, count in getattr(counts, split).items():
                totals[cell] += count
        return np.array(totals, np.int64)


class _Withheld(Census):
    """Under a privacy budget no count leaves a client, so every total is zero."""

    def held_by(self, clients: Iterable[str], split: str, reported: Array | None = None) -> Array:
        if reported is not None:
            return reported
        return self._add_up([self.pooled] if self.pooled else [], split)

    def for_method(self, method: str, clients: Iterable[str]) -> dict[str, Array]:
        raise InputError(
            f"'{method}' reads each client's counts of classes, which [privacy] hides."
        )

    def lost_cells(
        self,
        present: Iterable[str],
        missing: Iterable[str],
        split: str,
        least: int = 1,
        reported: Array | None = None,
    ) -> list[str]:
        if reported is None:
            return []
        lost = (reported == 0) & (self.total(split) >= least)
        return [self.cells[cell] for cell in np.flatnonzero(lost)]

    def never_scored(self) -> dict[str, str]:
        return dict.fromkeys(self.idle, "it has no training examples")

    def uncounted(self) -> list[str]:
        return []

    @property
    def most_scored(self) -> float:
        return math.inf


class _Pooled(_Withheld):
    """With secure sums alone, the server knows the totals and no client's own counts."""

    def beside_answers(self) -> Shapes:
        return {HELD: (len(self.cells),)}


def census_type(privacy: Privacy) -> type[Census]:
    """Return the kind of census that the server has under these settings."""
    if privacy.pools_counts:
        return _Pooled
    return _Withheld if privacy.hides_clients else Census
