"""The method `fedprox`."""

from pydantic import Field

from fedmeadow.common.config.table import Table
from fedmeadow.common.training.plan import Trained, pull_towards, snapshot
from fedmeadow.strategies.contract.declaration import ANY_TASK, EITHER_UNIT, Declaration
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local, Proceed


class FedProx(Part):
    """FedProx (Li et al., 2020): add (mu / 2) * ||w - w0||^2 to the local loss."""

    name = "fedprox"
    declares = Declaration(tasks=ANY_TASK, private_under=EITHER_UNIT)

    class Options(Table):
        mu: float = Field(0.01, ge=0)
        """μ, the strength of the pull towards the global model."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.plan.corrections.append(pull_towards(snapshot(local.model), self.options.mu))
        return proceed()
