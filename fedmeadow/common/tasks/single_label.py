"""Each example belongs to one class, which is stored as its number."""

from collections import Counter

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.metrics import LARGEST_LOSS, ROUNDING, Confusion, SplitScores
from fedmeadow.common.tasks.task import Outcomes, Task

CONFUSION = "confusion"  # rows of: the true class, the predicted one, and their count
BY_DOMAIN = "by-domain"  # a row a domain: its examples, how many were right, and their summed loss


class SingleLabel(Task):
    def __init__(self, classes: int) -> None:
        self.outputs = classes
        self.criterion = F.cross_entropy

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def judge(self, logits: Tensor, targets: Tensor) -> Outcomes:
        losses = F.cross_entropy(logits, targets, reduction="none").clamp(max=LARGEST_LOSS)
        labels = targets.cpu().numpy()
        predictions = logits.argmax(1).cpu().numpy()
        return Outcomes.of(labels, predictions, losses.cpu().numpy())

    def count_scores(self, outcomes: Outcomes, origins: Array, domains: int) -> Arrays:
        cells = Confusion.of(outcomes.labels, outcomes.predictions).cells()
        terms = (None, outcomes.right, outcomes.losses)
        return {
            CONFUSION: np.array(cells, np.int64).reshape(-1, 3),
            BY_DOMAIN: np.stack([np.bincount(origins, term, domains) for term in terms], 1),
        }

    def read_scores(self, counts: Arrays) -> SplitScores:
        cells = counts[CONFUSION]
        if cells.dtype.kind != "i" or (cells < 0).any():
            raise ValueError("confusion counts must be whole numbers, 0 or more")
        if (cells >= (self.outputs, self.outputs, 2**40)).any():
            raise ValueError("its confusion counts are impossible")
        confusion = Confusion(Counter({(true, said): n for true, said, n in cells.tolist()}))
        tallies = [(int(n), int(right), float(loss)) for n, right, loss in counts[BY_DOMAIN]]
        totals = [sum(tally[place] for tally in tallies) for place in (0, 1)]
        if totals != [confusion.counts.total(), confusion.right] or not all(
            0 <= right <= count and -ROUNDING <= loss <= count * (LARGEST_LOSS + ROUNDING)
            for count, right, loss in tallies
        ):
            raise ValueError("its scores by domain are impossible")
        return SplitScores(confusion, [tallies])

    def strata(self, targets: Array) -> Array:
        return targets
