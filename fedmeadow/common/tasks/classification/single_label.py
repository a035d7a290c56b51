"""Each example belongs to one class, which is stored as its number."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Evaluate
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.spelling import class_key, number_key
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.classification.estimates import SCORES
from fedmeadow.common.tasks.classification.lead import lead_score
from fedmeadow.common.tasks.classification.presenting.cases import SingleLabelPresenter
from fedmeadow.common.tasks.classification.scoring import ClassScoring, require_validation
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.likelihood import Multinomial
from fedmeadow.common.tasks.scoring import LARGEST_LOSS, Outcomes
from fedmeadow.common.text import some

_YES = frozenset({"yes", "y", "true", "positive", "pos", "+", "present"})
_NO = frozenset({"0", "no", "n", "false", "negative", "neg", "-", "absent", "other"})
_PAIRS = (("-1", "1"), ("-1", "+1"), ("f", "t"))  # these mean no and yes only beside each other


class SingleLabel(Task):
    """A softmax over the classes, trained on cross-entropy."""

    name = "single-label"
    gist = "are each of one class"
    scores = SCORES
    presenter_type = SingleLabelPresenter
    running = ("accuracy", "balanced_accuracy")

    def __init__(self, classes: Sequence[str], units: tuple[float, float] = (0.0, 1.0)) -> None:
        super().__init__(classes, units)
        self.criterion = F.cross_entropy
        self.cells = self.classes
        self.scoring = ClassScoring(self.classes, multi_label=False)
        self.guesses_positive = self.outputs == 2 and evident_positive(classes) is None

    def strata(self, targets: Array) -> Array:
        return targets

    def cells_of(self, targets: Array) -> Array:
        return targets

    def decision(self, positive: str, trained_on: Array) -> Decision:
        return Decision(positive=_positive_class(self.classes, positive, trained_on.tolist()))

    def check_evaluation(self, asked: Evaluate, decision: Decision, validated: Array) -> None:
        require_validation(asked, validated)
        if not asked.sensitivity:
            return
        if decision.positive is None or (self.guesses_positive and not asked.positive):
            raise InputError(
                "evaluate.sensitivity is that of one class, and the names do not show which. Name "
                f"it in evaluate.positive: one of {some(self.classes, 10)}."
            )
        require_validation(asked, validated, {decision.positive: self.classes[decision.positive]})

    def held_outputs(self, targets: Tensor) -> Tensor:
        return torch.bincount(targets, minlength=self.outputs) > 0

    def own_decision(self, joint: Decision, targets: Tensor, judged_on: Array) -> Decision:
        """Both models must aim at the score that they are compared by, or a threshold decides."""
        counts = np.bincount(targets.cpu().numpy(), minlength=self.outputs)
        lead = lead_score(judged_on if judged_on.any() else counts)
        decision = joint.for_another_head()
        if joint.is_balanced and lead == "balanced_accuracy":
            return decision.for_balanced_head(counts)
        return decision

    def likelihood(self, counts: Array) -> Multinomial:
        return Multinomial(counts)

    def judge(self, logits: Tensor, targets: Tensor, decision: Decision) -> Outcomes:
        losses = F.cross_entropy(logits, targets, reduction="none").clamp(max=LARGEST_LOSS)
        labels = targets.cpu().numpy()
        if decision.has_threshold:
            answers = decision.answers(logits.cpu().numpy())
        else:
            answers = logits.argmax(1).cpu().numpy()
        return Outcomes(labels, answers, (labels == answers)[:, None], losses.cpu().numpy())

    def probabilities(self, logits: Tensor, decision: Decision) -> Tensor:
        return _shifted(logits, decision).softmax(1)

    def answer_rows(self, logits: Tensor, decision: Decision, full: bool) -> list[dict[str, Any]]:
        labels = decision.answers(logits.numpy()).tolist()
        chances = self.probabilities(logits.double(), decision).tolist()
        return [
            {"label": self.classes[label], "confidence": row[label]}
            | ({f"p_{name}": p for name, p in zip(self.classes, row, strict=True)} if full else {})
            for label, row in zip(labels, chances, strict=True)
        ]

    def export_outputs(self, logits: Tensor, decision: Decision) -> dict[str, Tensor]:
        outputs = {"logits": logits, "probabilities": self.probabilities(logits, decision)}
        if decision.cutoff is None or decision.positive is None:
            return outputs
        is_positive = torch.arange(self.outputs, device=logits.device) == decision.positive
        shifted = _shifted(logits, decision)
        rivals = shifted.masked_fill(is_positive, -torch.inf).logsumexp(1)
        is_found = shifted[:, decision.positive] - rivals >= decision.cutoff
        best_other = logits.masked_fill(is_positive, -torch.inf).argmax(1)
        return outputs | {"label": best_other.masked_fill(is_found, decision.positive)}

    def export_metadata(self, decision: Decision) -> dict[str, str]:
        metadata = {"classes": json.dumps(self.classes)}
        if decision.positive is not None:
            metadata["positive"] = self.classes[decision.positive]
        if decision.threshold is not None:
            metadata["threshold"] = repr(decision.threshold)
        return metadata

    def contrast(self, logits: Tensor, decision: Decision) -> Tensor | None:
        """Of two classes, it is the log odds of the positive one."""
        if self.outputs != 2 or decision.positive is None:
            return None
        return logits[:, decision.positive] - logits[:, 1 - decision.positive]


def _shifted(logits: Tensor, decision: Decision) -> Tensor:
    return logits + logits.new_tensor(decision.shifts) if decision.shifts else logits


def _positive_class(classes: Sequence[str], named: str, trained_on: Sequence[float]) -> int | None:
    """Return the class that is `named`, or else the evident one of two.

    Where neither of two is evident, it is the rarer in training, and of equals the second.
    """
    if named:
        keys = list(map(class_key, classes))
        if class_key(named) not in keys:
            hint = suggest(named, classes)
            raise InputError(f"evaluate.positive = '{named}' is not a class. {hint}")
        return keys.index(class_key(named))
    if len(classes) != 2:
        return None
    evident = evident_positive(classes)
    return int(trained_on[1] <= trained_on[0]) if evident is None else evident


def evident_positive(classes: Sequence[str]) -> int | None:
    """Return the one of two classes that any reader would call positive, if their names show it."""
    if len(classes) != 2:
        return None
    first, second = map(number_key, classes)
    first_affirms = _affirms(first, second)
    second_affirms = _affirms(second, first)
    if first_affirms == second_affirms:
        return None
    return 0 if first_affirms else 1


def _affirms(name: str, other: str) -> bool:
    """Whether `name` says yes where `other` says no.

    A 1 beside a 2 does not: many tables code an absent disease as 1, and a present one as 2.
    """
    is_negated = bool(re.fullmatch(rf"no[nt]?[-_ ]?{re.escape(name)}", other))
    return name in _YES or other in _NO or (other, name) in _PAIRS or is_negated
