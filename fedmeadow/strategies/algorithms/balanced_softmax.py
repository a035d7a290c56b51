"""Balanced softmax (Ren et al., 2020): train on z_c + log n_c, and predict from z alone."""

from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.components.heads.head_tools import log_counts
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed


class BalancedSoftmax(Part):
    name = "balanced-softmax"
    slots = frozenset({Slot.OFFSET})

    @property
    def balances(self) -> bool:
        return True

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.plan.offset = log_counts(local)
        return proceed()
