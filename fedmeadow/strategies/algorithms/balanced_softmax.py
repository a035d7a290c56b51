"""The method `balanced-softmax`."""

from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.components.heads.head_tools import log_counts
from fedmeadow.strategies.contract.declaration import MIXES_EXAMPLES, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed


class BalancedSoftmax(Part):
    """Balanced softmax (Ren et al., 2020): train on z_c + log n_c, and predict from z alone."""

    name = "balanced-softmax"
    declares = Declaration(private_under=("client",), why_not_private=MIXES_EXAMPLES, balances=True)
    slots = frozenset({Slot.OFFSET})

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.plan.offset = log_counts(local)
        return proceed()
