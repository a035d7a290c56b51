"""All that the server carries from one round to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.strategies.contract.part import Part


@dataclass(frozen=True)
class ServerState:
    round: int  # the last one that was completed
    model: Arrays
    methods: Mapping[str, Arrays] = field(default_factory=dict)  # each part's `state`, by name
    # Each client's last round whose reply was used, which names the version of its private state.
    accepted: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A hook that edited an array in place would change an earlier state too.
        object.__setattr__(self, "model", {k: _read_only(a) for k, a in self.model.items()})

    @classmethod
    def of(
        cls, number: int, model: Arrays, parts: Sequence[Part], accepted: Mapping[str, int]
    ) -> Self:
        return cls(number, model, {part.name: dict(part.state) for part in parts}, accepted)

    def lend_to(self, parts: Sequence[Part]) -> None:
        """Hooks find their state in `self.state`. They get a copy of the dictionary."""
        for part in parts:
            part.state = dict(self.methods.get(part.name, {}))


def _read_only(array: Array) -> Array:
    array = np.asarray(array)
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array
