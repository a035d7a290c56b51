"""What follows when a result lacks some clients: it fails, or it carries a caveat."""

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import RunError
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
