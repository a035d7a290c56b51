"""The method `central`."""

from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.roles import SubModelPolicy


class Central(Part):
    """The reference without privacy: one client trains on everyone's data. Simulation only."""

    name = "central"
    declares = Declaration(
        tasks=ANY_TASK, why_not_private="it pools the clients' data", pools_data=True
    )
    slots = frozenset({Slot.WEIGHTS, Slot.PERSONAL})

    @property
    def personalises(self) -> bool:
        return False  # it holds the slot since private state would belong to no client

    def objects_to(self, other: Part) -> str | None:
        return "one client trains the whole model" if isinstance(other, SubModelPolicy) else None
