"""What a client counts of a model's outputs. The counts of several clients add up."""

from functools import cached_property
from typing import Self

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.classification import histograms
from fedmeadow.common.tasks.decision import LARGEST_LOG_ODDS, log_odds, to_probability
from fedmeadow.common.tasks.scoring import Outputs

COUNT = "count"  # the question for these counts
RELIABILITY_BINS = 10


class ClassOutputs(Outputs):
    """Outputs with what the scores of classes ask of them, each computed once."""

    @classmethod
    def of(cls, outputs: Outputs) -> Self:
        """Return these outputs with this class's methods."""
        if isinstance(outputs, cls):
            return outputs
        return cls(outputs.logits, outputs.labels, outputs.groups, outputs.decision)

    @property
    def classes(self) -> int:
        return int(self.logits.shape[1])

    @cached_property
    def answers(self) -> Array:
        return self.decision.answers(self.logits)

    @cached_property
    def odds(self) -> Array:
        if self.decision.multi_label:
            return self.logits.astype(np.float64).clip(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS)
        return log_odds(self.decision.shifted(self.logits))

    def has(self, label: int) -> Array:
        """Return which examples are of that class, or have that finding."""
        return _is(self.labels, label)

    def says(self, label: int) -> Array:
        return _is(self.answers, label)

    def bins(self, label: int, edges: Array) -> Array:
        return histograms.bins_of(np.arcsinh(self.odds[:, label]), edges)

    def forecasts(self, row: int) -> tuple[Array, Array, Array]:
        """Return each example's probability of a class, its bin, and whether the example is of it.

        The row after the last class is for each example's likeliest class.
        """
        label = self.odds.argmax(1) if row == self.classes else np.full(len(self.labels), row)
        chances = to_probability(self.odds[np.arange(len(label)), label])
        bins = np.minimum((chances * RELIABILITY_BINS).astype(int), RELIABILITY_BINS - 1)
        if self.labels.ndim > 1:
            return chances, bins, self.labels[np.arange(len(label)), label] > 0
        return chances, bins, self.labels == label

    def squared_errors(self, label: int) -> Array:
        """Return each example's squared error in the probability of that class."""
        errors = to_probability(self.odds[:, label]) - self.has(label)
        return np.asarray(errors**2)


def _is(labels: Array, label: int) -> Array:
    return np.asarray(labels[:, label] > 0 if labels.ndim > 1 else labels == label)


def count(outputs: ClassOutputs, edges: Array) -> Arrays:
    """Return the counts of these outputs in the bins that have these lower edges.

    Returns:
        histograms: For each class, a row for the other examples and one for its own.
        answers: A row for how often each class was answered, and one for how often rightly.
        reliability: For each row of `forecasts`, the examples, probabilities and outcomes by bin.
        squared-errors: The sum for each class.
    """
    classes, bins = edges.shape
    cells = (outputs.bins(c, edges[c]) + bins * outputs.has(c) for c in range(classes))
    counts = np.array([np.bincount(places, None, 2 * bins) for places in cells], np.int32)
    reliability = [
        [np.bincount(places, weights, RELIABILITY_BINS) for weights in (None, chances, happened)]
        for chances, places, happened in map(outputs.forecasts, range(classes + 1))
    ]
    answered = [outputs.has(c)[outputs.says(c)] for c in range(classes)]
    return {
        "histograms": counts.reshape(classes, 2, bins),
        "answers": np.array([list(map(len, answered)), list(map(np.sum, answered))]),
        "reliability": np.array(reliability, np.float64),
        "squared-errors": np.array([outputs.squared_errors(c).sum() for c in range(classes)]),
    }


def check_counts(counts: Arrays, tested: Array) -> None:
    """Raise ValueError unless they can be of `tested` examples in each of the task's cells."""
    others, positives = counts["histograms"].sum(2).T
    answered, right = counts["answers"]
    examples, chances, outcomes = counts["reliability"].transpose(1, 0, 2)
    several = len(tested) > len(positives)
    total, tested = (tested[:2].sum(), tested[1::2]) if several else (tested.sum(), tested)
    if not (
        np.array_equal(positives, tested)
        and np.array_equal(others, total - tested)
        and (answered.max() <= total if several else answered.sum() == total)
        and (right <= np.minimum(answered, tested)).all()
        and (examples.sum(1) == total).all()
        and (np.maximum(chances, outcomes) <= examples + 1e-6).all()
        and (counts["squared-errors"] <= total + 1e-6).all()
    ):
        raise ValueError("its histograms are not of the examples that it announced")
