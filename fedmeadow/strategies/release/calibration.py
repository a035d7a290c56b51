"""How a finished model answers: at the true rates, calibrated, and above a threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.config.settings import CLOSED_FORM
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import HEAD, OFFSET
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.decision import Calibration, Decision
from fedmeadow.common.tasks.scoring import VALIDATION
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.release.score_queries import ScoreQueries

T = TypeVar("T")


@runtime_checkable
class EstimatesCounts(Protocol):
    """A finish that learns the counts of classes with noise, where a budget hides the true ones."""

    estimated_counts: Array | None


def decision_for(
    federation: FederationInfo, balancers: Sequence[Part], notices: Notices
) -> Decision:
    """Return the decision of a finished model, whose head the `balancers` have balanced.

    It puts the probabilities back to the rates at which the task's cells occur.
    """
    experiment = federation.experiment
    is_closed_form_start = experiment.model.head == CLOSED_FORM and not experiment.rounds
    is_balanced = bool(balancers) or is_closed_form_start
    # A calibration fits the logits themselves to those rates.
    if experiment.evaluate.calibrate or not (is_balanced and federation.census.cells):
        return federation.decision
    counts = federation.census.total("train")
    for part in balancers:
        if isinstance(part, EstimatesCounts) and part.estimated_counts is not None:
            counts = part.estimated_counts
    if not counts.any():
        notices.caveat(
            "The probabilities are those of equally frequent classes, since the privacy budget "
            "hides the true counts. The finish 'lda' estimates them."
        )
    return federation.decision.for_balanced_head(counts)


@dataclass(frozen=True)
class Calibrator:
    """Fits a released model to the validation examples of the clients that have scored it."""

    about: ScoreQueries
    notices: Notices

    def calibrated(self) -> tuple[Arrays, float]:
        """Return the model and its temperature. That joins the head, and the prior the offset."""
        model = self.about.model

        def fit(about: ScoreQueries) -> Calibration:
            counts = about.counts(VALIDATION)
            unmasked = np.isfinite(self._offset)
            return about.scoring.calibrate(about.ask, counts, unmasked, self.notices.caveat)

        fitted = self._fit("the calibration", fit)
        scaled = ("temperature",) if f"{HEAD}frame" in model else ("weight", "bias")
        changed = {HEAD + name: model[HEAD + name] * fitted.scale for name in scaled}
        changed[OFFSET] = self._offset * fitted.scale + fitted.shifts
        rounded = {name: array.astype(np.float32) for name, array in changed.items()}
        return model | rounded, 1 / fitted.scale

    def decision(self, sensitivity: float) -> Decision:
        """Return the decision whose threshold finds this share of the positive examples."""

        def fit(about: ScoreQueries) -> Decision:
            counts = about.counts(VALIDATION)
            unmasked = np.isfinite(self._offset)
            scoring = about.scoring
            return scoring.fit_threshold(about.ask, counts, unmasked, about.decision, sensitivity)

        return self._fit("the threshold", fit)

    @property
    def _offset(self) -> Array:
        outputs = self.about.scored.federation.task.outputs
        return self.about.model.get(OFFSET, np.zeros(outputs, np.float32))

    def _fit(self, title: str, fit: Callable[[ScoreQueries], T]) -> T:
        try:
            fitted, missing = self.about.with_retries(title, VALIDATION, fit)
        except (ArithmeticError, np.linalg.LinAlgError) as error:
            raise RunError(
                f"{title.capitalize()} failed: {error}. A run's rounds are saved, and it can be "
                "resumed with other settings in [evaluate]."
            ) from error
        if missing:
            self.notices.caveat(f"{title.capitalize()} leaves out {list_failures(missing)}.")
        return fitted
