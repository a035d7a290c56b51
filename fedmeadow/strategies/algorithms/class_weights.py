"""The method `class-weights`."""

from functools import partial

from torch.nn import functional as F

from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.declaration import MIXES_EXAMPLES, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed


class ClassWeights(Part):
    """Class weights: each class that a client holds counts alike in its loss."""

    name = "class-weights"
    declares = Declaration(private_under=("client",), why_not_private=MIXES_EXAMPLES, balances=True)
    slots = frozenset({Slot.OFFSET})  # an offset would correct the same imbalance again

    def train(self, local: Local, proceed: Proceed) -> Trained:
        weight = 1 / local.class_counts().clamp(min=1)
        local.plan.criterion = partial(F.cross_entropy, weight=weight)
        return proceed()
