"""The method `fedsam`."""

from pydantic import Field

from fedmeadow.common.config.table import Table
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.declaration import ANY_TASK, MIXES_EXAMPLES, Declaration
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local, Proceed


class FedSAM(Part):
    """FedSAM (Qu et al., 2022; Caldarola et al., 2022): take each gradient a little way uphill."""

    name = "fedsam"
    declares = Declaration(
        tasks=ANY_TASK, private_under=("client",), why_not_private=MIXES_EXAMPLES
    )

    class Options(Table):
        rho: float = Field(0.05, gt=0)
        """The length of the step up the gradient."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        local.plan.ascent = self.options.rho
        return proceed()
