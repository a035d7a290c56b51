"""The method `fedrolex`."""

from fedmeadow.strategies.algorithms.heterofl import HeteroFL
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import SubModelPolicy


class FedRolex(HeteroFL):
    """FedRolex (Alam et al., 2022): as HeteroFL, but the kept channels move by one each round."""

    name = "fedrolex"

    def objects_to(self, other: Part) -> str | None:
        if other.keeps_state and not isinstance(other, SubModelPolicy):
            return f"a client's channels change every round, and what '{other.name}' keeps does not"
        return None

    def _start(self, number: int) -> int:
        return number - 1

    def _widest(self, family: str) -> float:
        """Return the widest client's limit. All channels train, but no wider model is scored."""
        return max(self.federation.limits.values())
