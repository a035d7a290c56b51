"""What a client counts of a model's outputs. The counts of several clients add up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.scores import histograms
from fedmeadow.common.scores.decision import Decision, log_odds, to_probability

RELIABILITY_BINS = 10


@dataclass(frozen=True)
class Outputs:
    """A model's logits on labelled examples. They never leave their client."""

    logits: Array
    labels: Array
    groups: Array  # a number an example; those of one patient share theirs
    decision: Decision

    def __getitem__(self, rows: Array) -> "Outputs":
        return Outputs(self.logits[rows], self.labels[rows], self.groups[rows], self.decision)

    @property
    def classes(self) -> int:
        return int(self.logits.shape[1])

    @cached_property
    def answers(self) -> Array:
        return self.decision.answers(self.logits)

    @cached_property
    def odds(self) -> Array:
        return log_odds(self.logits)

    def bins(self, label: int, edges: Array) -> Array:
        return histograms.bins_of(np.arcsinh(self.odds[:, label]), edges)

    def forecasts(self, row: int) -> tuple[Array, Array, Array]:
        """Each example's probability of a class, its bin, and whether the example is of it.

        The row after the last class is for each example's likeliest class.
        """
        label = self.logits.argmax(1) if row == self.classes else np.full(len(self.labels), row)
        chances = to_probability(self.odds[np.arange(len(label)), label])
        bins = np.minimum((chances * RELIABILITY_BINS).astype(int), RELIABILITY_BINS - 1)
        return chances, bins, self.labels == label


def count_shapes(edges: Array) -> Shapes:
    classes, bins = edges.shape
    return {
        "histograms": (classes, 2, bins),
        "answers": (2, classes),  # how often each class was answered, and how often rightly
        "reliability": (classes + 1, 3, RELIABILITY_BINS),  # examples, probabilities, outcomes
    }


def count(outputs: Outputs, edges: Array) -> Arrays:
    (classes, bins), answers = edges.shape, outputs.answers
    cells = (outputs.bins(c, edges[c]) + bins * (outputs.labels == c) for c in range(classes))
    reliability = [
        [np.bincount(places, weights, RELIABILITY_BINS) for weights in (None, chances, happened)]
        for chances, places, happened in map(outputs.forecasts, range(classes + 1))
    ]
    given = (answers, answers[answers == outputs.labels])
    return {
        "histograms": np.array(
            [np.bincount(own, None, 2 * bins) for own in cells], np.int32
        ).reshape(classes, 2, bins),
        "answers": np.array([np.bincount(own, None, classes) for own in given]),
        "reliability": np.array(reliability, np.float64),
    }


def check_counts(counts: Arrays, tested: Array) -> None:
    """Raises ValueError unless they can be of `tested` examples of each class."""
    others, own = counts["histograms"].sum(2).T
    answered, right = counts["answers"]
    examples, chances, outcomes = counts["reliability"].transpose(1, 0, 2)
    if not (
        np.array_equal(own, tested)
        and np.array_equal(others, tested.sum() - tested)
        and answered.sum() == tested.sum()
        and (right <= np.minimum(answered, tested)).all()
        and (examples.sum(1) == tested.sum()).all()
        and (np.maximum(chances, outcomes) <= examples + 1e-6).all()
    ):
        raise ValueError("its histograms are not of the examples that it announced")
