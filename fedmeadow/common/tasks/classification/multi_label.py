"""Each example has any number of findings, which are stored as a row of 0 and 1."""

import json
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Evaluate
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.classification.confusion import as_cells
from fedmeadow.common.tasks.classification.estimates import SCORES
from fedmeadow.common.tasks.classification.presenting.cases import MultiLabelPresenter
from fedmeadow.common.tasks.classification.scoring import ClassScoring, require_validation
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.likelihood import Binomials
from fedmeadow.common.tasks.scoring import LARGEST_LOSS, Outcomes


def binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of all findings' answers of yes or no."""
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype))


class MultiLabel(Task):
    """Each finding of each example is one answer of yes or no, and is counted as such."""

    name = "multi-label"
    gist = "have several labels"
    scores = SCORES
    presenter_type = MultiLabelPresenter
    running = ("accuracy", "balanced_accuracy")

    def __init__(self, classes: Sequence[str], units: tuple[float, float] = (0.0, 1.0)) -> None:
        super().__init__(classes, units)
        self.criterion = binary_loss
        self.cells = tuple(cell for name in classes for cell in (f"no {name}", name))
        self.answers_each = len(classes)
        self.scoring = ClassScoring(self.classes, multi_label=True)

    def for_own_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return logits, targets.to(logits.dtype)

    def strata(self, targets: Array) -> Array:
        """An example goes by its rarest finding, and those without any are a stratum too.

        Of equally rare ones the first by name counts, since holders may order them differently.
        """
        by_name = np.argsort(np.argsort([name.casefold() for name in self.classes]))
        rarity = targets.sum(0, dtype=np.int64) * self.outputs + by_name
        rarest = np.where(targets, rarity, np.iinfo(np.int64).max).argmin(1)
        return np.where(targets.any(1), rarest, self.outputs)

    def cells_of(self, targets: Array) -> Array:
        return as_cells(targets)

    def decision(self, positive: str, trained_on: Array) -> Decision:
        if positive:
            raise _refusal("evaluate.positive names one class against the others")
        return Decision(multi_label=True)

    def check_evaluation(self, asked: Evaluate, decision: Decision, validated: Array) -> None:
        if asked.calibrate:
            raise _refusal("evaluate.calibrate fits a softmax")
        present = {2 * place + 1: name for place, name in enumerate(self.classes)}
        require_validation(asked, validated, present if asked.sensitivity else {})

    def likelihood(self, counts: Array) -> Binomials:
        return Binomials(counts)

    def judge(self, logits: Tensor, targets: Tensor, decision: Decision) -> Outcomes:
        losses = F.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="none")
        mean_losses = losses.clamp(max=LARGEST_LOSS).mean(1).cpu().numpy()
        labels = targets.cpu().numpy()
        answers = logits.cpu().numpy() >= np.array(decision.cutoffs or 0.0)
        return Outcomes(labels, answers, (labels == answers).mean(1, keepdims=True), mean_losses)

    def probabilities(self, logits: Tensor, decision: Decision) -> Tensor:
        return logits.sigmoid()

    def answer_rows(self, logits: Tensor, decision: Decision, full: bool) -> list[dict[str, Any]]:
        """Findings are joined by bars, and their confidence is that of the least sure answer."""
        found = decision.answers(logits.numpy())
        chances = logits.double().sigmoid().numpy()
        confidences = np.where(found, chances, 1 - chances).min(1).tolist()
        return [
            {"label": "|".join(compress(self.classes, marks)), "confidence": confidence}
            | ({f"p_{name}": p for name, p in zip(self.classes, row, strict=True)} if full else {})
            for marks, confidence, row in zip(found, confidences, chances.tolist(), strict=True)
        ]

    def export_outputs(self, logits: Tensor, decision: Decision) -> dict[str, Tensor]:
        outputs = {"logits": logits, "probabilities": logits.sigmoid()}
        if decision.cutoffs:
            outputs["label"] = logits >= logits.new_tensor(decision.cutoffs)
        return outputs

    def export_metadata(self, decision: Decision) -> dict[str, str]:
        thresholds = decision.thresholds or [0.5] * self.outputs
        return {"classes": json.dumps(self.classes), "thresholds": json.dumps(thresholds)}


def _refusal(reason: str) -> InputError:
    return InputError(f"{reason}, and these examples have several labels. Leave it out.")
