"""Scoring a model on a client."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.examples import Examples
from fedmeadow.common.metrics import Confusion
from fedmeadow.common.models.classifier import Classifier

# A masked class has no finite loss; this is the loss of a probability of 1e-12.
_LARGEST_LOSS = 27.6


@torch.no_grad()
def predict(model: Classifier, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's predicted class and loss, on the CPU."""
    logits = model.eval().classify(features)
    losses = F.cross_entropy(logits, labels, reduction="none").clamp(max=_LARGEST_LOSS)
    return logits.argmax(1).cpu(), losses.cpu()


def confusion_and_loss(model: Classifier, examples: Examples) -> tuple[Confusion, float]:
    if not len(examples):
        return Confusion(), 0.0
    predictions, losses = predict(model, model.extract(examples.inputs), examples.labels)
    return Confusion.of(examples.labels.cpu().numpy(), predictions.numpy()), float(losses.mean())


class Scorer:
    """Scores models on one test set, under any label mix."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        # The last two backbones with their features: the global one, and one client's own.
        self._recent: list[tuple[list[Tensor], Tensor]] = []

    def class_counts(self, classes: int) -> Tensor:
        return self._examples.labels.bincount(minlength=classes)

    def score(self, model: Classifier, mix: Tensor) -> tuple[float, float] | None:
        """Accuracy and loss, with class c weighted by `mix[c]`. None if none of them is tested."""
        labels = self._examples.labels.cpu()
        weights = (mix.cpu().double() / self.class_counts(len(mix)).cpu().clamp(min=1))[labels]
        if not weights.any():
            return None
        predictions, losses = predict(model, self._extract(model), self._examples.labels)
        accuracy, loss = (
            (weights * v).sum() / weights.sum() for v in (predictions == labels, losses)
        )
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
