"""Each example has one number, which the head predicts in standard units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import InputError
from fedmeadow.common.sums import DIGITS, from_digits, to_digits
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.likelihood import Gaussian
from fedmeadow.common.tasks.regression.scoring import KEYS, SCORES, RegressionScoring
from fedmeadow.common.tasks.scoring import Outcomes

_MOST_STRATA = 10
_STRATUM_SIZE = 20  # examples, so that each split gets some of every stratum


@dataclass(frozen=True)
class SquaredError:
    """Half the mean squared error in standard units, so that one rate suits every target."""

    centre: float
    scale: float

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        standard = (targets - self.centre) / self.scale
        return (logits[:, 0].float() - standard).square().mean() / 2


class Regression(Task):
    """One linear output, trained on the squared error."""

    name = "regression"
    gist = "have a measurement"
    scores = SCORES
    running = KEYS
    scoring: RegressionScoring

    def __init__(self, classes: Sequence[str], units: tuple[float, float] = (0.0, 1.0)) -> None:
        super().__init__(classes, units)
        self.criterion = SquaredError(*units)
        self.scoring = RegressionScoring(*units)

    def strata(self, targets: Array) -> Array:
        """The strata are bands of about equal size, from low targets to high ones."""
        count = np.clip(len(targets) // _STRATUM_SIZE, 1, _MOST_STRATA)
        edges = np.sort(targets)[len(targets) * np.arange(1, count) // count]
        return np.searchsorted(np.unique(edges), targets, side="right")

    def for_own_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Both are one number an example, in standard units."""
        return logits[:, 0], ((targets - self.centre) / self.scale).to(logits.dtype)

    def unit_sums(self, targets: Array, groups: Array) -> Array:
        """These are the count, the sum and the sum of squares, of five groups or of none."""
        values = targets.astype(np.float64) if len(np.unique(groups)) >= FLOOR else np.zeros(0)
        sums = (len(values), math.fsum(values), math.fsum(values**2))
        return np.array([to_digits(number) for number in sums], np.float64).ravel()

    def units_from(self, sums: Array) -> tuple[float, float]:
        count, total, squares = map(from_digits, sums.reshape(-1, DIGITS))
        if count < 1:
            raise InputError(
                f"No client has {FLOOR} training examples of different groups, so none may say "
                "how large the target is. Use fewer and larger clients."
            )
        mean = total / count
        deviation = math.sqrt(max(float(squares / count - mean**2), 0))
        if deviation <= 1e-7 * abs(mean):
            raise InputError(f"The target is {float(mean):g} throughout, so nothing can be learnt.")
        # The model file shows both, and needs no more than three digits of the deviation.
        places = 2 - math.floor(math.log10(deviation))
        return float(round(mean, places)), round(deviation, places)

    def likelihood(self, counts: Array) -> Gaussian:
        return Gaussian(counts, (self.centre, self.scale))

    def judge(self, logits: Tensor, targets: Tensor, decision: Decision) -> Outcomes:
        return self.scoring.outcomes(logits.cpu().numpy(), targets.cpu().numpy())

    def answer_rows(self, logits: Tensor, decision: Decision, full: bool) -> list[dict[str, Any]]:
        if full:
            raise InputError("This model predicts a number, and so has no probabilities.")
        return [{"prediction": value} for value in self.in_own_unit(logits.double())[:, 0].tolist()]

    def export_outputs(self, logits: Tensor, decision: Decision) -> dict[str, Tensor]:
        return {"prediction": self.in_own_unit(logits)[:, 0]}

    def contrast(self, logits: Tensor, decision: Decision) -> Tensor:
        return self.in_own_unit(logits)[:, 0]
