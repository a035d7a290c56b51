"""The method `ditto`."""

from copy import deepcopy

from pydantic import Field

from fedmeadow.common.config.table import Table
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Trained, pull_towards, snapshot
from fedmeadow.strategies.components.heads.head_tools import plain_plan
from fedmeadow.strategies.contract.declaration import ANY_TASK, EITHER_UNIT, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed, Release


class Ditto(Part):
    """Ditto (Li et al., 2021): beside the global model, a private one that is pulled towards it."""

    name = "ditto"
    declares = Declaration(tasks=ANY_TASK, private_under=EITHER_UNIT)
    slots = frozenset({Slot.PERSONAL})
    keeps_state = True

    class Options(Table):
        strength: float = Field(1.0, ge=0)
        """λ, the strength of the pull towards the global model."""
        epochs: int = Field(1, ge=1)
        """The private model's epochs a round."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        personal = deepcopy(local.model)
        plan = plain_plan(local, self.options.epochs)
        anchors = snapshot(personal)
        trained = proceed()
        if local.private:
            personal.adopt(local.private)
        plan.settings = plan.settings.changed(cuda_graphs=False)  # a copy would record anew
        plan.corrections.append(pull_towards(anchors, self.options.strength))
        train(personal, local.examples, plan)
        local.private.update(personal.arrays())
        return trained

    def personalise(self, local: Local, release: Release) -> None:
        if local.private:
            local.model.adopt(local.private)
