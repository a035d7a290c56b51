"""`evaluate.calibrate` and `evaluate.sensitivity`: the last two changes to a released model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import HEAD, OFFSET
from fedmeadow.common.tasks.statistics.decision import Decision
from fedmeadow.common.tasks.statistics.fitting import (
    VALIDATION,
    Calibration,
    fit_calibration,
    fit_cutoffs,
)
from fedmeadow.common.text import list_failures, some
from fedmeadow.strategies.release.score_queries import Panel

T = TypeVar("T")


@dataclass(frozen=True)
class Calibrator:
    panel: Panel
    caveat: Callable[[str], None]

    def calibrated(self) -> tuple[Arrays, float]:
        """The model, and its temperature. That joins the head, and the prior the offset."""
        model = self.panel.model
        names = self.panel.federation.spec.classes
        offset = model.get(OFFSET, np.zeros(len(names), np.float32))

        def fit(panel: Panel) -> Calibration:
            counts = panel.counts(VALIDATION) * np.isfinite(offset)
            if np.count_nonzero(counts) < 2:
                raise ArithmeticError("the validation examples are of fewer than two classes")
            unseen = [names[c] for c in np.flatnonzero(np.isfinite(offset) & (counts == 0))]
            if unseen:
                self.caveat(
                    f"No validation example is of {some(unseen)}, so the calibrated model gives "
                    "that a probability near 0."
                )
            return fit_calibration(panel.ask, counts, np.isfinite(offset))

        fitted = self._consult("the calibration", fit)
        if not fitted.informative:
            self.caveat("On the validation examples, the model ranks no better than chance.")
        scaled = ("temperature",) if f"{HEAD}frame" in model else ("weight", "bias")
        changed = {HEAD + name: model[HEAD + name] * fitted.scale for name in scaled}
        changed[OFFSET] = offset * fitted.scale + fitted.shifts
        return model | {k: a.astype(np.float32) for k, a in changed.items()}, 1 / fitted.scale

    def decision(self, sensitivity: float) -> Decision:
        spec = self.panel.federation.spec
        positive = self.panel.decision.positive
        labels = range(len(spec.classes)) if positive is None else [positive]

        def fit(panel: Panel) -> list[float]:
            counts = (
                panel.counts(VALIDATION)[1::2] if spec.multi_label else panel.counts(VALIDATION)
            )
            for label in labels:
                if not counts[label]:
                    raise ArithmeticError(f"no validation example is of {spec.classes[label]}")
                if OFFSET in panel.model and np.isinf(panel.model[OFFSET][label]):
                    raise ArithmeticError(f"the model never predicts {spec.classes[label]}")
            return fit_cutoffs(panel.ask, panel.classes, labels, sensitivity)

        cutoffs = self._consult("the threshold", fit)
        if spec.multi_label:
            return Decision(multi_label=True, cutoffs=tuple(cutoffs))
        return self.panel.decision.model_copy(update={"cutoff": cutoffs[0]})

    def _consult(self, task: str, fit: Callable[[Panel], T]) -> T:
        try:
            fitted, missing = self.panel.consult(task, VALIDATION, fit)
        except (ArithmeticError, np.linalg.LinAlgError) as error:
            raise RunError(
                f"{task.capitalize()} failed: {error}. A run's rounds are saved, and it can be "
                "resumed with other settings in [evaluate]."
            ) from error
        if missing:
            self.caveat(f"{task.capitalize()} leaves out {list_failures(missing)}.")
        return fitted
