"""The method `fedlc`."""

from pydantic import Field

from fedmeadow.common.config.table import Table
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.declaration import MIXES_EXAMPLES, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed


class FedLC(Part):
    """FedLC (Zhang et al., 2022): train on z_c - tau * n_c^(-1/4)."""

    name = "fedlc"
    declares = Declaration(private_under=("client",), why_not_private=MIXES_EXAMPLES)
    slots = frozenset({Slot.OFFSET})

    class Options(Table):
        tau: float = Field(1.0, ge=0)
        """τ, the size of the offset."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.plan.offset = -self.options.tau * local.class_counts().clamp(min=1e-8) ** -0.25
        return proceed()
