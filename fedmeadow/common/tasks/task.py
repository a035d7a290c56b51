"""What a kind of target must say, so that training, scoring and partitions need not know it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.metrics import SplitScores


@dataclass(frozen=True)
class Outcomes:
    """For each example: its target, the model's prediction, how right that is, and its loss."""

    labels: Array
    predictions: Array
    right: Array
    losses: Array

    @classmethod
    def of(cls, labels: Array, predictions: Array, losses: Array) -> Self:
        right = labels == predictions
        return cls(labels, predictions, right.mean(1) if right.ndim > 1 else right, losses)

    @property
    def accuracy(self) -> float | None:
        return float(self.right.mean()) if len(self.labels) else None


class Task(ABC):
    outputs: int  # of the head
    criterion: Callable[[Tensor, Tensor], Tensor]  # the mean training loss of logits and targets

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def judge(self, logits: Tensor, targets: Tensor) -> Outcomes: ...

    @abstractmethod
    def count_scores(self, outcomes: Outcomes, origins: Array, domains: int) -> Arrays:
        """What a client reports of an evaluation: counts that add up across clients.

        `origins` has the number of each example's domain.
        """

    @abstractmethod
    def read_scores(self, counts: Arrays) -> SplitScores:
        """The server's half of `count_scores`. Raises ValueError for counts that cannot be."""

    @abstractmethod
    def strata(self, targets: Array) -> Array:
        """A whole number for each example. Splits keep their shares, and partitions skew them."""
