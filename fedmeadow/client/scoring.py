"""Scoring a model on a client."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array
from fedmeadow.common.inputs.examples import Examples
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.outputs import require_finite
from fedmeadow.common.tasks.metrics import LARGEST_LOSS, Confusion, Tally


@dataclass(frozen=True)
class Outcomes:
    """Each example's true class, predicted class and loss."""

    labels: Array
    predictions: Array
    losses: Array

    @property
    def right(self) -> Array:
        right: Array = self.labels == self.predictions
        return right

    @property
    def accuracy(self) -> float | None:
        return float(self.right.mean()) if len(self.labels) else None

    def confusion(self) -> Confusion:
        return Confusion.of(self.labels, self.predictions)

    def by_domain(self, origins: Array, domains: int) -> list[Tally]:
        sums = (np.bincount(origins, terms, domains) for terms in (None, self.right, self.losses))
        return [(int(n), int(right), float(loss)) for n, right, loss in zip(*sums, strict=True)]


@torch.no_grad()
def predict(model: Classifier, examples: Examples, features: Tensor | None = None) -> Outcomes:
    if not len(examples):
        return Outcomes(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    logits = model.eval().classify(model.extract(examples.inputs) if features is None else features)
    losses = F.cross_entropy(require_finite(logits), examples.labels, reduction="none")
    losses = losses.clamp(max=LARGEST_LOSS)
    return Outcomes(
        *(tensor.cpu().numpy() for tensor in (examples.labels, logits.argmax(1), losses))
    )


class Scorer:
    """Scores models on one test set, under any mix of domains and classes."""

    def __init__(self, examples: Examples, cells: Array) -> None:
        self._examples = examples
        self.cells = cells
        # The last two backbones with their features: the global one, and one client's own.
        self._recent: list[tuple[list[Tensor], Tensor]] = []

    def score(self, model: Classifier, mix: Array) -> tuple[float, float] | None:
        """Accuracy and loss, each cell weighted by how often `mix` holds it. None if untested."""
        tested = np.bincount(self.cells)
        weights = np.bincount(mix, minlength=len(tested))[self.cells] / tested[self.cells]
        if not weights.any():
            return None
        outcomes = predict(model, self._examples, self._extract(model))
        accuracy, loss = (np.average(v, weights=weights) for v in (outcomes.right, outcomes.losses))
        return float(accuracy), float(loss)

    def _extract(self, model: Classifier) -> Tensor:
        """Most models to be scored share a backbone, and so their features."""
        backbone = list(model.backbone.state_dict().values())
        for index, (known, features) in enumerate(self._recent):
            if all(map(torch.equal, backbone, known)):
                self._recent.insert(0, self._recent.pop(index))
                return features
        features = model.extract(self._examples.inputs)
        self._recent = [([tensor.clone() for tensor in backbone], features), *self._recent[:1]]
        return features
