"""The method `fedbabu`."""

from pydantic import Field

from fedmeadow.common.config.table import Table
from fedmeadow.common.models.classifier import trainable
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.components.heads.head_tools import plain_plan
from fedmeadow.strategies.contract.declaration import ANY_TASK, EITHER_UNIT, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed, Release


class FedBABU(Part):
    """FedBABU (Oh et al., 2022): the head stays as it began, and clients fine-tune at the end."""

    name = "fedbabu"
    declares = Declaration(
        tasks=ANY_TASK,
        private_under=EITHER_UNIT,
        freezes_head=True,
        finish_options=("epochs",),
        needs_trained_backbone="it freezes the head, so nothing would train",
    )
    slots = frozenset({Slot.HEAD, Slot.PERSONAL})

    class Options(Table):
        epochs: int = Field(5, ge=1)
        """Epochs of fine-tuning at the end."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.plan.groups = [trainable(local.model.backbone)]
        return proceed()

    def personalise(self, local: Local, release: Release) -> None:
        model = local.model.adopt(release.trained)
        train(model, local.examples, plain_plan(local, self.options.epochs))
