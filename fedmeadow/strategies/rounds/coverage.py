"""What follows when a result lacks some clients: it fails, or it carries a caveat."""

from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import RunError
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import list_failures, some
from fedmeadow.strategies.channel.participation import Participation
from fedmeadow.strategies.contract.federation_info import FederationInfo

GO_ON = "To go on without {}, set faults.allow-missing = true."


def require_cells(
    federation: FederationInfo,
    title: str,
    participation: Participation,
    split: str,
    least: int = 1,
    small: Array | None = None,
) -> list[str]:
    """Return the task's cells, such as classes, that an exchange loses with its missing clients.

    Args:
        federation: The clients.
        title: That of the exchange.
        participation: Who is in its total.
        split: The examples that it is about.
        least: The fewest examples in a cell that a client reports on.
        small: Marks the cells that the clients who answered hold, but too few of for a total.

    Raises:
        RunError: It loses any, and `faults.allow-missing` is not set.
    """
    failures = participation.failures
    if not failures:
        return []
    census = federation.census
    lost = census.lost_cells(participation.used, failures, split, least, participation.held)
    if small is not None:  # the missing clients may have kept these above the floor
        everyones = census.total("train")
        present = census.held_by(participation.used, "train", participation.held)
        sunk = small & (present < everyones) & (everyones >= FLOOR)
        lost += [census.cells[cell] for cell in np.flatnonzero(sunk)]
    if lost and not federation.experiment.faults.allow_missing:
        who = some(sorted(failures))
        raise RunError(
            f"Without {who}, {title} would lose the classes {some(lost, 10)}. "
            f"{list_failures(failures)}. Bring {who} back and resume the run. {GO_ON.format(who)}"
        )
    return lost


@dataclass(frozen=True)
class Coverage:
    """The rule for a query that lacks some answers.

    Attributes:
        quorum: The share of those asked that must answer.
        decisive: Whether the query shapes the released model, and not only a round's score.
        prefix: What stands before each of its notices.
    """

    federation: FederationInfo
    quorum: float
    notices: Notices
    decisive: bool = True
    prefix: str = ""

    def require(
        self, title: str, participation: Participation, least: int = 1, small: Array | None = None
    ) -> None:
        """Raise RunError if too much is missing, as `require_cells` does, and else say what is."""
        participation.require(title, self.quorum)
        if not participation.failures:
            return
        text = (
            f"Only {len(participation.used)} of {len(participation.asked)} clients answered "
            f"{title}. Missing is {list_failures(participation.failures)}."
        )
        if self.decisive:
            lost = require_cells(self.federation, title, participation, "train", least, small)
            if lost:
                text += f" It lacks the classes {some(lost, 10)}."
        self.disclose(text)

    def disclose(self, text: str) -> None:
        """Say what a query lacks: in a caveat if it is decisive, and otherwise in a note."""
        tell = self.notices.caveat if self.decisive else self.notices.note
        tell(self.prefix + text)
