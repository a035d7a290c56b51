"""`evaluate.calibrate` and `evaluate.sensitivity`: the last two changes to a released model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import HEAD, OFFSET
from fedmeadow.common.tasks.decision import Calibration, Decision
from fedmeadow.common.tasks.scoring import VALIDATION
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.release.score_queries import Panel

T = TypeVar("T")


@dataclass(frozen=True)
class Calibrator:
    """It fits a released model to the validation examples of a panel's clients."""

    panel: Panel
    caveat: Callable[[str], None]

    def calibrated(self) -> tuple[Arrays, float]:
        """Return the model and its temperature. That joins the head, and the prior the offset."""
        model = self.panel.model

        def fit(panel: Panel) -> Calibration:
            unmasked = np.isfinite(self._offset)
            scoring = panel.federation.task.scoring
            return scoring.calibrate(panel.ask, panel.counts(VALIDATION), unmasked, self.caveat)

        fitted = self._consult("the calibration", fit)
        scaled = ("temperature",) if f"{HEAD}frame" in model else ("weight", "bias")
        changed = {HEAD + name: model[HEAD + name] * fitted.scale for name in scaled}
        changed[OFFSET] = self._offset * fitted.scale + fitted.shifts
        return model | {k: a.astype(np.float32) for k, a in changed.items()}, 1 / fitted.scale

    def decision(self, sensitivity: float) -> Decision:
        """Return the decision whose threshold finds this share of the positive examples."""

        def fit(panel: Panel) -> Decision:
            counts = panel.counts(VALIDATION)
            unmasked = np.isfinite(self._offset)
            scoring = panel.federation.task.scoring
            return scoring.fit_threshold(panel.ask, counts, unmasked, panel.decision, sensitivity)

        return self._consult("the threshold", fit)

    @property
    def _offset(self) -> Array:
        outputs = self.panel.federation.task.outputs
        return self.panel.model.get(OFFSET, np.zeros(outputs, np.float32))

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
