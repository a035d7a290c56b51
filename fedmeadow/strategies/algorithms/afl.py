"""The method `afl`."""

import numpy as np
from pydantic import Field

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.table import Table
from fedmeadow.strategies.components.adaptive_weighting import WeighsByLoss, shares_of
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.views import Cohort, Round


def project(values: Array, total: float) -> Array:
    """Return the nearest point that has no negative entry and sums to `total`."""
    thresholds = (np.sort(values)[::-1].cumsum() - total) / np.arange(1, len(values) + 1)
    projected: Array = (values - thresholds.max()).clip(min=0)
    return projected


class AFL(WeighsByLoss):
    """Agnostic federated learning (Mohri et al., 2019): raise each client's weight by its loss."""

    name = "afl"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="it weighs clients by losses that they would send without noise",
        predicts_locally=True,
    )

    class Options(Table):
        lr: float = Field(0.1, gt=0)
        """The step on the clients' weights."""

    options: Options

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        """Return the weights. A cohort trades only its own, so absent clients keep theirs."""
        clients = [update.name for update in round_.updates]
        weights = np.array([self.state.get(name, 1 / round_.population) for name in clients])
        raised = project(weights + self.options.lr * self.losses(round_), weights.sum())
        self.state.update(zip(clients, map(np.asarray, raised), strict=True))
        return shares_of(weights)
