"""The clients behind a Grid. Ours describe themselves, and other people's get an adapter."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from logging import INFO, WARNING
from typing import cast

from flwr.app import Message
from flwr.common.logger import log
from flwr.serverapp import Grid

from fedmeadow.common.arrays import Arrays, Layout
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import Notices
from fedmeadow.common.privacy.census import Census
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.meter import Meter
from fedmeadow.common.tasks.decision import LIKELIEST
from fedmeadow.common.text import printable
from fedmeadow.strategies.contract.composition import check_needs
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import NEEDS_OUR_CLIENTS, Part
from fedmeadow.strategies.contract.roles import policy_of

Names = Mapping[int, str]  # clients, by node id

NODE_WAIT_SECONDS = 120.0
_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25


class Directory(ABC):
    """What the round loop asks about the clients on a Grid. The Grids of our clients are one."""

    @abstractmethod
    def client_names(self) -> dict[int, str]:
        """Return the clients that can be asked, by node id."""

    @abstractmethod
    def federation(self) -> FederationInfo:
        """Return what is known of their experiment, their model and their data."""

    def introduce(self, parts: Sequence[Part]) -> None:
        """Tell the methods about the clients. Raise InputError if they cannot run on them."""
        federation = self.federation()
        check_needs(parts, federation.experiment, federation.real)
        if not policy_of(parts):
            federation.require_whole_models()
        for part in parts:
            part.meet(federation)

    @cached_property
    def meter(self) -> Meter:
        """What counts the cost. Only the Grids of our own clients tell it of their messages."""
        return Meter()

    def frozen(self) -> FrozenArrays:
        """Return the arrays that the clients keep, so that they travel only once."""
        return FrozenArrays()

    def teams(self, clients: Sequence[str], reply_bytes: int) -> list[list[str]]:
        """Return the teams in which these clients may be evaluated, or none if each is asked."""
        return []

    def absent(self) -> set[str]:
        """Return the clients that are no longer waited for."""
        return set()

    def await_absent(self) -> None:  # noqa: B027  (only real sites can be absent)
        """Wait for the absent clients once more."""

    def forget(self, message_ids: set[str]) -> None:  # noqa: B027
        """Give up on these messages, whose deadline has passed."""


class ForeignClients(Directory):
    """The nodes of a plain Grid, which run someone else's ClientApp. A node's id is its name."""

    def __init__(self, grid: Grid, at_least: int) -> None:
        self._grid = grid
        self._at_least = at_least

    def client_names(self) -> dict[int, str]:
        """Return the nodes that are there, once enough of them have joined."""
        return {node: str(node) for node in wait_for_nodes(self._grid, self._at_least)}

    def federation(self) -> FederationInfo:
        """Return a federation of which nothing is known."""
        # It has no model, and its overrides keep the round loop from asking for one.
        return _ForeignFederation(Experiment(), cast(ModelSpec, None), {})

    def introduce(self, parts: Sequence[Part]) -> None:
        """Tell the methods nothing. One that asks for its `federation` is then refused by name."""


class _ForeignFederation(FederationInfo):
    """Its clients send arrays and numbers of unknown meaning, so nothing can be checked."""

    counts_scores = False
    decision = LIKELIEST

    @property
    def census(self) -> Census:
        return _NoCensus()

    def known_layout(self, model: Arrays) -> Layout | None:
        return None

    def gives_finite_outputs(self, model: Arrays, variant: ModelSpec | None) -> bool:
        return True


class _NoCensus(Census):
    def check_is_taken(self, method: str) -> None:
        raise InputError(NEEDS_OUR_CLIENTS.format(method))


def directory_of(grid: Grid, at_least: int = 1) -> Directory:
    """Return the clients on any Grid. Of other people's, `at_least` are waited for."""
    return grid if isinstance(grid, Directory) else ForeignClients(grid, at_least)


def wait_for_nodes(grid: Grid, count: int, seconds: float = NODE_WAIT_SECONDS) -> list[int]:
    """Return the Grid's nodes as soon as there are `count` of them, or raise RunError."""
    deadline = time.monotonic() + seconds
    while True:
        nodes = sorted(grid.get_node_ids())
        if len(nodes) >= count:
            return nodes
        if time.monotonic() > deadline:
            raise RunError(f"Only {len(nodes)} of {count} nodes joined within {seconds:g} s.")
        time.sleep(0.05)


def send(grid: Grid, messages: Iterable[Message], timeout: float | None) -> Iterator[Message]:
    """Send messages, and yield their replies as they arrive. No other reply is asked for."""
    waiting = set(grid.push_messages(list(messages)))
    start = time.monotonic()
    while waiting:
        asked = time.monotonic()
        for reply in grid.pull_messages(list(waiting)):
            waiting.discard(reply.metadata.reply_to_message_id)
            yield reply
        if not waiting:
            return
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout:
            directory_of(grid).forget(waiting)
            return
        # A Grid whose pull waits for replies by itself needs no pause on top.
        pause = min(max(waited / 200, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        time.sleep(max(asked + pause - time.monotonic(), 0))


def log_note(text: str) -> None:
    """Write a line to Flower's log, which is where the user of a ServerApp looks."""
    log(INFO, "%s", printable(text, len(text)))


def log_warning(text: str) -> None:
    """Write a warning to Flower's log."""
    log(WARNING, "%s", printable(text, len(text)))


def logged_warnings() -> Notices:
    """Return a collector that writes each notice to Flower's log, as a warning."""
    return Notices(listener=lambda notice: log_warning(notice.text))
