"""The method `fedavgm`."""

from pydantic import Field

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.table import Table
from fedmeadow.strategies.contract.declaration import ANY_TASK, EITHER_UNIT, Declaration
from fedmeadow.strategies.contract.part import Part, Slot


class FedAvgM(Part):
    """FedAvgM (Hsu et al., 2019): v = momentum * v + delta, then w = w + lr * v."""

    name = "fedavgm"
    declares = Declaration(tasks=ANY_TASK, private_under=EITHER_UNIT)
    slots = frozenset({Slot.STEP})

    class Options(Table):
        momentum: float = Field(0.9, ge=0, lt=1)
        """The server's momentum."""
        lr: float = Field(1.0, gt=0)
        """The server's learning rate."""

    options: Options

    def step(self, delta: Arrays) -> Arrays:
        momentum = self.options.momentum
        self.state = {name: momentum * self.state.get(name, 0) + d for name, d in delta.items()}
        return {name: self.options.lr * velocity for name, velocity in self.state.items()}
