"""The method `qfedavg`."""

import numpy as np
from pydantic import Field

from fedmeadow.common.arrays import Array, dot
from fedmeadow.common.config.table import Table
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.components.adaptive_weighting import WeighsByLoss
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.views import Cohort, Local, Proceed, Round, Update

LR = "lr"


class QFedAvg(WeighsByLoss):
    """q-FedAvg (Li et al., 2020): weigh clients by loss^q, and step by an estimated curvature."""

    name = "qfedavg"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="it weighs clients by losses that they would send without noise",
        predicts_locally=True,
        needs_sgd="it takes a delta over the rate for a gradient",
    )

    class Options(Table):
        q: float = Field(0.1, ge=0, le=20)
        """The power of a client's loss in its weight."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.reported[LR] = local.plan.settings.lr
        return super().train(local, proceed)

    def check(self, update: Update) -> None:
        super().check(update)
        update.number(LR, least=1e-100)

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        q = self.options.q
        losses = self.losses(round_) + 1e-10
        lr = np.array([update.metrics[LR] for update in round_.updates])
        by_array = [[dot(delta, delta) for delta in cohort.deltas(name)] for name in cohort.names]
        squares = np.sum(by_array, axis=0)
        powers = (losses / losses.max()) ** q  # the common factor cancels, and could overflow
        curvatures = q * powers / losses * squares / lr**2 + powers / lr
        coefficients: Array = powers / lr / curvatures.sum()
        return coefficients
