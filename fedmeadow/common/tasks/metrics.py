"""Confusion counts, which add up across clients, and the scores made from them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Self, TypeVar

import numpy as np

from fedmeadow.common.arrays import Array

GROUPS = ("many", "medium", "few")
# A masked class has no finite loss; this is the loss of a probability of 1e-12.
LARGEST_LOSS = 27.6
ROUNDING = 1e-4  # by which a reported score may leave its range

T = TypeVar("T")
Tally = tuple[int, int, float]  # examples, how many were right, and their summed loss


def as_cells(labels: Array) -> Array:
    """Classes stay as they are. Of a row of findings, number k gives 2k if absent, and 2k + 1."""
    return labels if labels.ndim == 1 else (2 * np.arange(labels.shape[1]) + labels).ravel()


def classes_in(labels: Array) -> Array:
    """Each example's class, or each of its findings."""
    return labels if labels.ndim == 1 else labels.nonzero()[1]


@dataclass
class Confusion:
    """How often each (true, predicted) pair of classes occurred. Sparse: most pairs never do."""

    counts: Counter[tuple[int, int]] = field(default_factory=Counter)

    @classmethod
    def of(cls, labels: Array, predictions: Array) -> Self:
        return cls(
            Counter(zip(as_cells(labels).tolist(), as_cells(predictions).tolist(), strict=True))
        )

    def cells(self) -> list[list[int]]:
        return [[*pair, count] for pair, count in sorted(self.counts.items())]

    def add(self, other: Self) -> None:
        self.counts.update(other.counts)

    @property
    def right(self) -> int:
        return sum(count for (true, predicted), count in self.counts.items() if true == predicted)

    @property
    def accuracy(self) -> float | None:
        """None, not 0, if nothing was scored."""
        total = self.counts.total()
        return self.right / total if total else None

    def true_counts(self) -> Counter[int]:
        totals: Counter[int] = Counter()
        for (true, _), count in self.counts.items():
            totals[true] += count
        return totals

    def recalls(self) -> dict[int, float]:
        """The accuracy on each class that was scored."""
        return {c: self.counts[c, c] / n for c, n in sorted(self.true_counts().items()) if n}


@dataclass
class SplitScores:
    """One model's scores on one split, of one client or of several together."""

    confusion: Confusion = field(default_factory=Confusion)
    tallies: list[list[Tally]] = field(default_factory=list)  # by client, then by domain
    multi_label: bool = False  # then it counts answers, in the cells of `as_cells`

    def add(self, other: Self) -> None:
        self.multi_label |= other.multi_label
        self.confusion.add(other.confusion)
        self.tallies += other.tallies

    @property
    def accuracy(self) -> float | None:
        return self.confusion.accuracy

    @property
    def balanced_accuracy(self) -> float | None:
        recalls = self.confusion.recalls()
        # A finding that nobody has, or everybody, has only one of its two rates.
        return mean_of(
            own for c, own in recalls.items() if not self.multi_label or c ^ 1 in recalls
        )

    def by_class(self, scores: Mapping[int, T]) -> dict[int, T]:
        """Of findings, those of their presence."""
        return (
            {c // 2: own for c, own in scores.items() if c % 2} if self.multi_label else {**scores}
        )

    @property
    def sensitivities(self) -> dict[int, float]:
        return self.by_class(self.confusion.recalls())

    def by_domain(self) -> dict[int, tuple[float, float]]:
        """The accuracy and the mean loss on each domain that was scored."""
        by_domain = zip(*self.tallies, strict=False)
        sums = (map(math.fsum, zip(*rows, strict=True)) for rows in by_domain)
        return {d: (right / n, loss / n) for d, (n, right, loss) in enumerate(sums) if n}


def frequency_groups(counts: Sequence[int]) -> list[str]:
    """Each class's group: the largest classes that reach 75 % of the examples are `many`, those
    that go on to 95 % are `medium`, and the rest are `few`."""
    groups = [""] * len(counts)
    before = 0
    total = sum(counts)
    for label in sorted(range(len(counts)), key=lambda label: -counts[label]):
        groups[label] = GROUPS[(100 * before >= 75 * total) + (100 * before >= 95 * total)]
        before += counts[label]
    return groups


def mean_of(scores: Iterable[float | None]) -> float | None:
    """The mean of the scores that exist."""
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def fairness(
    accuracies: Sequence[float], losses: Sequence[float]
) -> dict[str, float | None] | None:
    """How evenly a model serves clients or domains, each counting the same. None without any."""
    count = len(accuracies)
    if not count:
        return None
    ranked = sorted(accuracies)
    mean = fmean(accuracies)
    tenth = math.ceil(count / 10)
    # In a sorted list, half the sum of all absolute differences is this weighted sum.
    differences = math.fsum((2 * rank - count + 1) * a for rank, a in enumerate(ranked))
    return {
        "mean": mean,
        "std": stdev(ranked) if count > 1 else 0.0,
        "min": ranked[0],
        "max_loss": max(losses, default=None),
        "gap": fmean(ranked[-tenth:]) - fmean(ranked[:tenth]),
        "gini": differences / (count**2 * mean) if mean else 0.0,
        "jain": mean**2 / fmean(a * a for a in ranked) if mean else 1.0,
    }
