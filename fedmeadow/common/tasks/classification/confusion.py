"""Confusion counts: the statistic of every evaluation of classes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.tasks.scoring import Statistic
from fedmeadow.common.tasks.summary import mean_of


def as_cells(labels: Array) -> Array:
    """Return classes as they are. In a row of findings, number k gives 2k if absent, or 2k + 1."""
    return labels if labels.ndim == 1 else (2 * np.arange(labels.shape[1]) + labels).ravel()


@dataclass
class Confusion(Statistic):
    """How often each pair of a true and an answered cell occurred. Most pairs never do."""

    cells: int
    multi_label: bool  # then each finding of each example is one answer of yes or no
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)

    def add(self, other: Self) -> None:
        self.pairs.update(other.pairs)

    def counts(self) -> dict[int, int]:
        totals: Counter[int] = Counter()
        for (true, _), count in self.pairs.items():
            totals[true] += count
        return +totals

    def terms(self) -> Array:
        right = sum(count for (true, said), count in self.pairs.items() if true == said)
        return np.array([self.pairs.total(), right])

    def scores(self) -> dict[str, float | None]:
        answers, right = self.terms().tolist()
        recalls = self.recalls()
        if self.multi_label:  # a finding that nobody has, or everybody, lacks one of its two rates
            recalls = {cell: recall for cell, recall in recalls.items() if cell ^ 1 in recalls}
        return {
            "accuracy": right / answers if answers else None,
            "balanced_accuracy": mean_of(recalls.values()),
        }

    def to_compact(self) -> Array:
        rows = [[*pair, count] for pair, count in sorted(self.pairs.items())]
        return np.array(rows, np.int64).reshape(-1, 3)

    def to_dense(self, brief: bool) -> Array:
        true, said, count = self.to_compact().T
        dense = np.zeros((self.cells, 2 if brief else self.cells))
        np.add.at(dense, (true, (said != true).astype(int) if brief else said), count)
        return dense

    def recalls(self) -> dict[int, float]:
        """Return the accuracy in each cell that has examples."""
        return {cell: self.pairs[cell, cell] / n for cell, n in sorted(self.counts().items())}

    def answers_by_cell(self) -> Array:
        """Return three rows: each cell's examples, how often it was answered, and rightly."""
        true, said, count = self.to_compact().T
        weighted = ((true, count), (said, count), (true, count * (true == said)))
        return np.array([np.bincount(cells, weights, self.cells) for cells, weights in weighted])
