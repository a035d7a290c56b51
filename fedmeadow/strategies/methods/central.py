"""The reference without privacy: one client trains on everyone's data. Simulation only."""

from fedmeadow.strategies.part import Part, Slot


class Central(Part):
    name = "central"
    slots = frozenset({Slot.WEIGHTS, Slot.PERSONAL})
    pools_data = True

    @property
    def personalises(self) -> bool:
        return False  # it holds the slot since private state would belong to no client
