"""Class weights: each class that a client holds counts alike in its loss."""

from functools import partial

from torch.nn import functional as F

from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed


class ClassWeights(Part):
    name = "class-weights"
    slots = frozenset({Slot.OFFSET})  # an offset would correct the same imbalance again

    @property
    def balances(self) -> bool:
        return True

    def train(self, local: Local, proceed: Proceed) -> Trained:
        weight = 1 / local.class_counts().clamp(min=1)
        local.plan.criterion = partial(F.cross_entropy, weight=weight)
        return proceed()
