"""Who took part in an exchange, and whether they are enough."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Message, RecordDict

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.codec import MALFORMED
from fedmeadow.common.text import list_failures, printable, some
from fedmeadow.strategies.contract.federation_info import FederationInfo

GO_ON = "To go on without {}, set faults.allow-missing = true."


class TooFewRepliesError(RunError):
    """An exchange ended below its quorum. Unlike a dead worker, a caller may get by without it."""


class MissingAnswersError(Exception):
    """A total that is of no use without everyone's answer lacks some. `failures` says why."""

    def __init__(self, failures: Mapping[str, str]) -> None:
        self.failures = dict(failures)


def quorum_of(asked: int, share: float) -> int:
    """Return how many of those that are asked must reply. That is at least one."""
    return max(math.ceil(share * asked - 1e-9), 1)


@dataclass
class Participation:
    """Who was asked, whose reply was used, and why the others' were not.

    Attributes:
        asked: The clients' names, by node id.
        used: Those whose replies are in the total.
        failures: The reason for each of the others.
        passed_over: Those that were drawn for a round, but known to be absent.
        held: The used clients' examples in each cell, if a secure sum has reported them.
    """

    asked: dict[int, str] = field(default_factory=dict)
    used: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)
    held: Array | None = None

    def collect(self, replies: Iterable[Message], use: Callable[[str, RecordDict], None]) -> None:
        """Pass each reply and its client's name to `use`, which refuses it by raising."""
        silent = dict(self.asked)
        for reply in replies:
            name = silent.pop(reply.metadata.src_node_id, None)
            if name is None:
                continue
            if reply.has_error():
                self.failures[name] = reply.error.reason or f"error {reply.error.code}"
                continue
            try:
                use(name, reply.content)
            except MALFORMED as error:
                self.failures[name] = printable(str(error))
            except KeyError as error:
                self.failures[name] = f"its reply lacks {error}"
            else:
                self.used.append(name)
        self.failures |= dict.fromkeys(silent.values(), "no reply")
        self.used.sort()

    def require(self, title: str, quorum: float = 0.0) -> None:
        """Raise TooFewRepliesError unless this share of the replies, and at least one, is used."""
        if not self.used:
            raise TooFewRepliesError(f"No usable reply to {title}. {list_failures(self.failures)}.")
        needed = quorum_of(len(self.asked), quorum)
        if len(self.used) < needed:
            raise TooFewRepliesError(
                f"{len(self.used)} of {len(self.asked)} replies to {title} are usable, and "
                f"faults.quorum asks for {needed}. {list_failures(self.failures)}."
            )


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
            f"Without {who}, {title} would lose the {census.in_words(lost)}. "
            f"{list_failures(failures)}. Bring {who} back and resume the run. {GO_ON.format(who)}"
        )
    return lost
