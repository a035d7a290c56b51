"""FedProx (Li et al., 2020): add (mu / 2) * ||w - w0||^2 to the local loss."""

from pydantic import Field

from fedmeadow.common.config.settings import Table
from fedmeadow.common.models.classifier import trainable
from fedmeadow.common.training.loop import Trained, pull_towards
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local, Proceed


class FedProx(Part):
    name = "fedprox"

    class Options(Table):
        mu: float = Field(0.01, ge=0)

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        weights = trainable(local.model)
        start = [weight.detach().clone() for weight in weights]
        local.plan.corrections.append(pull_towards(weights, start, self.options.mu))
        return proceed()
