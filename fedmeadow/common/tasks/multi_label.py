"""Each example has any number of findings, which are stored as a row of 0 and 1."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.metrics import LARGEST_LOSS, SplitScores, as_cells
from fedmeadow.common.tasks.single_label import SingleLabel
from fedmeadow.common.tasks.task import Outcomes, Task


def binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype))


class MultiLabel(Task):
    """Each finding of each example is one answer of yes or no, and is counted as such."""

    def __init__(self, findings: Sequence[str]) -> None:
        self.outputs = len(findings)
        self.criterion = binary_loss
        self._answers = SingleLabel(2 * len(findings))
        self._by_name = np.argsort(np.argsort([name.casefold() for name in findings]))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def judge(self, logits: Tensor, targets: Tensor) -> Outcomes:
        losses = F.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="none")
        mean = losses.clamp(max=LARGEST_LOSS).mean(1).cpu().numpy()
        return Outcomes.of(targets.cpu().numpy(), (logits >= 0).cpu().numpy(), mean)

    def count_scores(self, outcomes: Outcomes, origins: Array, domains: int) -> Arrays:
        true = as_cells(outcomes.labels)
        said = as_cells(outcomes.predictions)
        each = Outcomes.of(true, said, np.repeat(outcomes.losses, self.outputs))
        return self._answers.count_scores(each, np.repeat(origins, self.outputs), domains)

    def read_scores(self, counts: Arrays) -> SplitScores:
        scores = self._answers.read_scores(counts)
        if any(true // 2 != said // 2 for true, said in scores.confusion.counts):
            raise ValueError("its confusion counts are impossible")
        return replace(scores, multi_label=True)

    def strata(self, targets: Array) -> Array:
        """An example goes by its rarest finding, and those without any are a stratum too.

        Of equally rare ones the first by name counts, since holders may order them differently.
        """
        rarity = targets.sum(0, dtype=np.int64) * self.outputs + self._by_name
        rarest = np.where(targets, rarity, np.iinfo(np.int64).max).argmin(1)
        return np.where(targets.any(1), rarest, self.outputs)
