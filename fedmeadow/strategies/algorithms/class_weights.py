"""The method `class-weights`."""

from fedmeadow.common.training.plan import Trained, WeightedLoss
from fedmeadow.strategies.contract.declaration import MIXES_EXAMPLES, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed


class ClassWeights(Part):
    """Class weights: each class that a client holds counts alike in its loss."""

    name = "class-weights"
    declares = Declaration(private_under=("client",), why_not_private=MIXES_EXAMPLES, balances=True)
    slots = frozenset({Slot.LOSS, Slot.OFFSET})  # an offset would correct the same imbalance again

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.plan.criterion = WeightedLoss(1 / local.class_counts().clamp(min=1))
        return proceed()
