"""What combines a round's contributions."""

from dataclasses import dataclass, field

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.protocol.contribution import Contribution


@dataclass(frozen=True)
class Reduction:
    delta: Arrays  # the cohort's, for every array that the contributions' deltas name
    statistics: Arrays = field(default_factory=dict)  # the cohort's total of each
    distances: dict[str, float] = field(default_factory=dict)  # of each client's delta from that


class Reducer:
    """One serves one round. Replies arrive in any order, which must not change the result."""

    def add(self, contribution: Contribution) -> None:
        """It has passed the server's checks. Raise ValueError to drop it, and keep none of it."""
        raise NotImplementedError

    def result(self) -> Reduction:
        """Called once, after one `add` or more."""
        raise NotImplementedError

    def close(self) -> None:
        """Called however the round ends."""
