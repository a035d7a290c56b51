"""Scoring a model on a client."""

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Array
from fedmeadow.common.inputs.examples import Examples
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.outputs import require_finite
from fedmeadow.common.tasks.task import Outcomes


@torch.no_grad()
def predict(model: Classifier, examples: Examples, features: Tensor | None = None) -> Outcomes:
    if not len(examples):
        return Outcomes(np.zeros(0, int), np.zeros(0, int), np.zeros(0, bool), np.zeros(0))
    logits = model.eval().classify(model.extract(examples.inputs) if features is None else features)
    return model.task.judge(require_finite(logits), examples.labels)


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
