"""The role of each array of a model, which decides whether it travels and how it is combined."""

from collections.abc import Mapping
from enum import Enum
from typing import Self, TypeVar

from fedmeadow.common.arrays import Array

T = TypeVar("T")


class Role(Enum):
    TRAINABLE = "trainable"  # methods may weight, mask and step its updates
    FROZEN = "frozen"  # no client changes it, so none sends it back
    STATISTIC = "statistic"  # a floating-point buffer, such as BatchNorm's mean: only averaged
    COUNTER = "counter"  # a buffer of whole numbers, which takes the clients' maximum


class Layout(dict[str, Role]):
    """By the names of a `state_dict`."""

    @classmethod
    def guess(cls, arrays: Mapping[str, Array]) -> Self:
        """For other people's clients, whose model the server knows only by PyTorch's names."""

        def role(name: str, array: Array) -> Role:
            if array.dtype.kind != "f":
                return Role.COUNTER
            is_statistic = name.endswith(("running_mean", "running_var"))
            return Role.STATISTIC if is_statistic else Role.TRAINABLE

        return cls({name: role(name, array) for name, array in arrays.items()})

    def select(self, named: Mapping[str, T], *roles: Role) -> dict[str, T]:
        """The entries of `named` that have one of these roles, in their own order."""
        return {name: value for name, value in named.items() if self.get(name) in roles}

    def unfrozen(self, named: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in named.items() if self.get(name) is not Role.FROZEN}
