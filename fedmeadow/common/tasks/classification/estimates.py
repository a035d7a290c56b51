"""The scores that counts give, and how much each group of examples moves them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.classification import histograms
from fedmeadow.common.tasks.classification.counts import RELIABILITY_BINS, ClassOutputs
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import Score, group_squares

RATES = ("sensitivity", "specificity", "ppv", "npv")
SCORES = (
    Score("accuracy", "accuracy", selectable=True),
    Score("balanced_accuracy", "balanced accuracy", selectable=True),
    Score("auroc", "AUROC", is_share=False, selectable=True),
    Score("auprc", "average precision", is_share=False, selectable=True),
    Score("ece", "calibration error", higher_is_better=False),
    Score("brier", "Brier score", higher_is_better=False, is_share=False, highest=2.0),
    Score("sensitivity", "sensitivity"),
    Score("specificity", "specificity"),
    Score("ppv", "positive predictive value"),
    Score("npv", "negative predictive value"),
)
KEYS = tuple(score.key for score in SCORES)
ACCURACY, BALANCED, AUROC, AUPRC, ECE, BRIER, SENSITIVITY, SPECIFICITY, PPV, NPV = range(len(KEYS))
AVERAGED = [AUROC, AUPRC, SENSITIVITY, SPECIFICITY, PPV, NPV]
LARGEST = np.array([score.highest for score in SCORES])


@dataclass(frozen=True)
class Estimates:
    """Its tables have a column for each of `KEYS`, a row a class, and a last row for all."""

    edges: Array
    counts: Arrays
    decision: Decision

    @property
    def classes(self) -> int:
        return len(self.edges)

    @cached_property
    def tested(self) -> Array:
        return np.asarray(self.counts["histograms"][:, 1].sum(1))

    @cached_property
    def total(self) -> float:
        return float(self.counts["histograms"][0].sum())

    @property
    def headline(self) -> int | None:
        """The class whose scores stand for the model. With more than two, their means do."""
        return self.decision.positive if self.classes == 2 else None

    @property
    def brier_weight(self) -> float:
        """The weight of each class in the overall Brier score.

        As in scikit-learn, more than two classes are summed. Two classes and findings are averaged.
        """
        is_summed = self.classes > 2 and not self.decision.multi_label
        return 1.0 if is_summed else 1 / self.classes

    @cached_property
    def denominators(self) -> Array:
        """The examples that each of the four rates is a share of, by class."""
        answered = self.counts["answers"][0]
        return np.stack([self.tested, self.total - self.tested, answered, self.total - answered], 1)

    @cached_property
    def balanced_over(self) -> tuple[Array, Array]:
        """The rows and the columns whose mean is the balanced accuracy."""
        if self.decision.multi_label:
            mixed = (self.tested > 0) & (self.tested < self.total)
            return np.flatnonzero(mixed), np.array([SENSITIVITY, SPECIFICITY])
        held = np.flatnonzero(self.tested)
        return held if len(held) > 1 else held[:0], np.array([SENSITIVITY])

    @cached_property
    def gaps(self) -> Array:
        """By row and bin: the outcomes less their probabilities, as a share of all examples."""
        _, chances, outcomes = self.counts["reliability"].transpose(1, 0, 2)
        return np.asarray((outcomes - chances) / max(self.total, 1))

    @cached_property
    def values(self) -> Array:
        """The table of scores, with NaN where one is undefined."""
        table = np.full((self.classes + 1, len(KEYS)), np.nan)
        if not self.total:
            return table
        by_class = table[:-1]
        overall = table[-1]
        answered, found = self.counts["answers"]
        cleared = self.total - self.tested - answered + found
        by_class[:, SENSITIVITY:] = rates_of(self.total, self.tested, answered, found)
        by_class[:, AUROC] = list(map(histograms.auroc, self.counts["histograms"]))
        by_class[:, AUPRC] = list(map(histograms.average_precision, self.counts["histograms"]))
        table[:, ECE] = np.abs(self.gaps).sum(1)
        by_class[:, BRIER] = self.counts["squared-errors"] / self.total
        overall[BRIER] = by_class[:, BRIER].sum() * self.brier_weight
        overall[ACCURACY] = found.sum() / self.total
        if self.decision.multi_label:
            overall[ACCURACY] = (found + cleared).mean() / self.total
            overall[ECE] = by_class[:, ECE].mean()
        rates = by_class[np.ix_(*self.balanced_over)]
        if rates.size:
            overall[BALANCED] = rates.mean()
        for key in AVERAGED:
            if np.isfinite(by_class[:, key]).any():
                overall[key] = np.nanmean(by_class[:, key])
        if self.headline is not None:
            overall[AUROC:] = by_class[self.headline, AUROC:]
        return table

    def influences(self, outputs: ClassOutputs) -> Iterator[Array]:
        """Yield for each row of the tables each example's influence on each score."""
        shape = (len(outputs.labels), len(KEYS))
        summed = np.zeros(shape)
        balanced = np.zeros(shape[0])
        headline = None
        rows, columns = self.balanced_over
        for label in range(self.classes):
            influence = self._class_influence(outputs, label)
            yield influence
            summed += influence
            if label in rows:
                balanced += influence[:, columns].mean(1) / len(rows)
            if label == self.headline:
                headline = influence
        overall = summed / np.isfinite(self.values[:-1]).sum(0).clip(1)
        right = outputs.answers == outputs.labels
        if self.decision.multi_label:
            right = right.mean(1)
        else:
            overall[:, ECE] = self._ece_influence(outputs, self.classes)
        overall[:, ACCURACY] = (right - self.values[-1, ACCURACY]) / self.total
        overall[:, BALANCED] = balanced
        overall[:, BRIER] = summed[:, BRIER] * self.brier_weight
        if headline is not None:
            overall[:, AUROC:] = headline[:, AUROC:]
        yield overall

    def spread(self, outputs: ClassOutputs) -> Arrays:
        """Return one client's part of the variances, times the squared total lest it be tiny."""
        names, groups = np.unique(outputs.groups, return_inverse=True)
        squares = []
        gaps = []
        for row, influence in enumerate(self.influences(outputs)):
            squares.append(group_squares(influence * self.total, groups))
            chances, bins, happened = outputs.forecasts(row)
            cells = groups * RELIABILITY_BINS + bins
            sums = np.bincount(cells, happened - chances, len(names) * RELIABILITY_BINS)
            gaps.append((sums.reshape(-1, RELIABILITY_BINS) ** 2).sum(0))
        behind = [
            [np.count_nonzero(np.bincount(groups[rows])) for rows in _members(outputs, label).T]
            for label in range(self.classes)
        ]
        return {
            "squares": np.array(squares),
            "gap-squares": np.array(gaps, np.float64),
            "groups": np.array([*behind, [len(names)] * len(RATES)]),
        }

    def _class_influence(self, outputs: ClassOutputs, label: int) -> Array:
        influence = np.zeros((len(outputs.labels), len(KEYS)))
        values = self.values[label]
        is_own = outputs.has(label)
        histogram = self.counts["histograms"][label]
        cells = is_own.astype(int), outputs.bins(label, self.edges[label])
        influence[:, AUROC] = histograms.auroc_influence(histogram)[cells]
        influence[:, AUPRC] = histograms.precision_influence(histogram)[cells]
        influence[:, ECE] = self._ece_influence(outputs, label)
        influence[:, BRIER] = (outputs.squared_errors(label) - values[BRIER]) / self.total
        misses = (is_own == outputs.says(label))[:, None] - values[SENSITIVITY:]
        weights = _members(outputs, label) / self.denominators[label].clip(1)
        influence[:, SENSITIVITY:] = weights * misses
        return np.where(np.isfinite(values), influence, 0.0)

    def _ece_influence(self, outputs: ClassOutputs, row: int) -> Array:
        chances, bins, happened = outputs.forecasts(row)
        signed = np.sign(self.gaps[row])[bins] * (happened - chances)
        return np.asarray((signed - self.values[row, ECE]) / self.total)


def rates_of(total: float, tested: Array, answered: Array, found: Array) -> Array:
    """Return a row a class of the four `RATES`, with NaN where one is undefined."""
    cleared = total - tested - answered + found
    wholes = np.stack([tested, total - tested, answered, total - answered], 1)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.stack([found, cleared, found, cleared], 1) / wholes)


def _members(outputs: ClassOutputs, label: int) -> Array:
    """Return which examples each of the four rates is a share of."""
    is_own = outputs.has(label)
    said = outputs.says(label)
    return np.stack([is_own, ~is_own, said, ~said], 1)
