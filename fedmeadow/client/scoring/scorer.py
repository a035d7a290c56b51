"""Scoring a model on a client."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Array
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.outputs import require_finite
from fedmeadow.common.tasks.decision import LIKELIEST, Decision
from fedmeadow.common.tasks.scoring import Outcomes

_MOST_OFFSETS = 4096


def judge(model: Classifier, examples: Examples, decision: Decision = LIKELIEST) -> Outcomes:
    """Return what the model answers for each of the examples, and how good that is."""
    return model.task.judge(_logits(model, examples), examples.labels, decision)


def logits_of(model: Classifier, examples: Examples) -> Array:
    """Return the model's logits for the examples, of which there may be none."""
    return _logits(model, examples).cpu().numpy()


@torch.no_grad()
def _logits(model: Classifier, examples: Examples) -> Tensor:
    if not len(examples):
        return torch.zeros(0, model.task.outputs, device=examples.device)
    return require_finite(model.classify(model.extract(examples.inputs)))


@dataclass
class _Known:
    """What some of a model's tensors give on the test set."""

    tensors: list[Tensor]
    outputs: Tensor
    heads: list["_Known"] = field(default_factory=list)  # of a backbone
    by_bin: dict[tuple[bytes, Decision], Array] = field(default_factory=dict)  # of a head


class Scorer:
    """Scores models on one test set, under any mix of domains and classes.

    Thousands of clients' models may differ only in their offsets. So it keeps the features of the
    last two backbones, the logits of their last two heads, and the scores under each offset.
    """

    def __init__(self, examples: Examples, bins: Array) -> None:
        self.examples = examples
        self.bins = bins
        self.tested = np.bincount(bins)
        self._backbones: list[_Known] = []

    def of(self, model: Classifier, features: Callable[[], Tensor] | None = None) -> "ModelScorer":
        """Return a scorer of this model, which holds until anything but its offset changes.

        `features` returns those of the test set, if they can be had without a forward pass.
        """
        return ModelScorer(self, model, self._head(model, features) if len(self.bins) else None)

    @torch.no_grad()
    def _head(self, model: Classifier, features: Callable[[], Tensor] | None) -> _Known:
        tensors = list(model.eval().backbone.state_dict().values())
        if model.stages is not None:
            tensors.append(model.stages)
        backbone = _recall(self._backbones, tensors)
        if not backbone:
            outputs = features() if features else model.extract(self.examples.inputs)
            backbone = _keep(self._backbones, tensors, outputs)
        tensors = [
            *model.head.state_dict().values(),
            *([] if model.power is None else [model.power]),
        ]
        return _recall(backbone.heads, tensors) or _keep(
            backbone.heads, tensors, model.head_logits(backbone.outputs)
        )


class ModelScorer:
    """One model on a scorer's test set. Its weights are looked up once, which is the dear part."""

    def __init__(self, scorer: Scorer, model: Classifier, head: _Known | None) -> None:
        self._scorer = scorer
        self._head = head  # None without test examples
        self._model = model

    def score(self, mix: Array, decision: Decision = LIKELIEST) -> tuple[float, float] | None:
        """Return the basic score and the loss, with each bin as frequent as in `mix`, or None."""
        scorer = self._scorer
        tested = self._scorer.tested
        weights = np.bincount(mix, minlength=len(tested))[: len(tested)] * (tested > 0)
        head = self._head
        if head is None or not weights.any():
            return None
        task = self._model.task
        offset = self._model.offset
        key = b"" if offset is None else offset.cpu().numpy().tobytes(), decision
        sums = head.by_bin.get(key)
        if sums is None:
            logits = head.outputs if offset is None else head.outputs + offset
            outcomes = task.judge(require_finite(logits), scorer.examples.labels, decision)
            sums = outcomes.sums_by(scorer.bins)
            if len(head.by_bin) < _MOST_OFFSETS:
                head.by_bin[key] = sums
        *terms, loss = (sums.T * (weights / tested.clip(1))).sum(1)
        score = task.scoring.score_of_mix(terms, sums[:, :-1].sum(0).tolist())
        return None if score is None else (score, float(loss / weights.sum()))

    def logits(self, places: Array) -> Array:
        """Return the logits of the test examples at these places."""
        if self._head is None or not len(places):
            return logits_of(self._model, self._scorer.examples[:0])
        known = self._head.outputs
        offset = self._model.offset
        logits = known[torch.from_numpy(places).to(known.device)]
        return require_finite(logits if offset is None else logits + offset).cpu().numpy()


def _recall(recent: list[_Known], tensors: list[Tensor]) -> _Known | None:
    for place, known in enumerate(recent):
        if len(tensors) == len(known.tensors) and all(map(_equal, tensors, known.tensors)):
            recent.insert(0, recent.pop(place))
            return known
    return None


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.is_cpu and first.dtype == second.dtype == torch.float32:
        return np.array_equal(first.numpy(), second.numpy())  # several times as fast as PyTorch
    return torch.equal(first, second)


def _keep(recent: list[_Known], tensors: list[Tensor], outputs: Tensor) -> _Known:
    recent[:] = [_Known([tensor.clone() for tensor in tensors], outputs), *recent[:1]]
    return recent[0]
