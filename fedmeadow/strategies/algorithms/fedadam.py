"""The method `fedadam`."""

import numpy as np
from pydantic import Field

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.table import Table
from fedmeadow.strategies.contract.declaration import ANY_TASK, EITHER_UNIT, Declaration
from fedmeadow.strategies.contract.part import Part, Slot


class FedAdam(Part):
    """FedAdam (Reddi et al., 2021): Adam on the server, without bias correction."""

    name = "fedadam"
    declares = Declaration(tasks=ANY_TASK, private_under=EITHER_UNIT)
    slots = frozenset({Slot.STEP})

    class Options(Table):
        lr: float = Field(0.01, gt=0)
        """The server's learning rate."""
        beta1: float = Field(0.9, ge=0, lt=1)
        """The decay of the first moment."""
        beta2: float = Field(0.99, ge=0, lt=1)
        """The decay of the second moment."""
        tau: float = Field(1e-3, gt=0)
        """τ, which is added to the root of the second moment."""

    options: Options

    def step(self, delta: Arrays) -> Arrays:
        state = self.state
        beta1 = self.options.beta1
        beta2 = self.options.beta2
        step = {}
        for name, d in delta.items():
            m = state[f"m/{name}"] = beta1 * state.get(f"m/{name}", 0) + (1 - beta1) * d
            v = state[f"v/{name}"] = beta2 * state.get(f"v/{name}", 0) + (1 - beta2) * d * d
            step[name] = self.options.lr * m / (np.sqrt(v) + self.options.tau)
        return step
