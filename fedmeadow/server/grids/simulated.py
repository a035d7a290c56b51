"""Simulated clients: any node can serve any of them, so a cohort travels in a few even packs."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import cast

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedmeadow.common.errors import InputError, RunError, WorkerLostError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import Roster, RunSetup
from fedmeadow.common.text import printable
from fedmeadow.server.grids.packing import Pack, PackingGrid
from fedmeadow.strategies.channel.clients import wait_for_nodes
from fedmeadow.strategies.channel.participation import GO_ON

# A pack's replies are held in memory together, so this bounds the server's memory for each node.
PACK_BYTES = 48 << 20
_OVERHEAD = 20  # a client's fixed cost, in examples
_FEWEST_FOR_TEAMS = 16  # the messages of fewer clients cost next to nothing
_TTL = 365 * 86400  # Flower's default of 12 hours would end a long pack as if its worker had died


class SimulatedGrid(PackingGrid):
    """The Grid of a simulation, whose nodes are workers that serve any client."""

    ttl = _TTL

    def __init__(
        self, grid: Grid, setup: RunSetup, roster: Roster, note: Callable[[str], None]
    ) -> None:
        super().__init__(grid, setup, roster, real=False)
        self.deadline = setup.experiment.faults.deadline or None
        self._note = cache(note)  # every worker says the same, in every round
        self._chores: list[Callable[[], None]] = []

    @contextmanager
    def deferring(self, allowed: bool) -> Iterator[Callable[[Callable[[], None]], None]]:
        """Yield a function that keeps a chore until several workers are busy, if it may."""
        overlaps = allowed and not self.deadline and len(list(self._grid.get_node_ids())) > 1
        try:
            yield self._chores.append if overlaps else lambda chore: chore()
        finally:
            self._do_chores()

    def teams(self, clients: Sequence[str], reply_bytes: int) -> list[list[str]]:
        """Return a team a node if memory allows. Mods and deadlines are for each client."""
        if len(clients) < _FEWEST_FOR_TEAMS or self.roster.has_mods or self.deadline:
            return []
        return self._share(clients, max(PACK_BYTES // reply_bytes, 1))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._do_chores()
        return super().pull_messages(message_ids)

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.pop(0)()

    def _packs(self, messages: list[Message]) -> Iterator[Pack]:
        """Yield packs of even work, one a node if memory allows. No result depends on them."""
        for group in _one_kind_and_one_a_client(messages):
            named = {self._names[message.metadata.dst_node_id]: message for message in group}
            for names in self._share(list(named), self._room(group)):
                yield {name: named[name] for name in names}

    def _share(self, clients: Sequence[str], room: int) -> list[list[str]]:
        """Share the clients evenly among the nodes, in lists of at most `room`."""
        nodes = len(wait_for_nodes(self._grid, 1))
        count = min(nodes * math.ceil(len(clients) / room / nodes), len(clients))
        costs = {name: (self.roster.samples[name] or 0) + _OVERHEAD for name in clients}
        return balance(costs, count, room)

    def _room(self, group: list[Message]) -> int:
        """Return how many of these requests one pack may hold."""
        if wire.may_sum_on_node(group[0].content):
            return len(group)
        if self.deadline:
            return 1  # so that a slow client costs only its own reply
        largest = max(wire.expected_reply_bytes(message.content) for message in group)
        return max(PACK_BYTES // max(largest, 1), 1)

    def _dispatch(self) -> None:
        """Give each idle node the next pack."""
        if not self._queued:
            return
        busy = {node for node, _ in self._sent.values()}
        for node in sorted(set(self._grid.get_node_ids()) - busy)[: len(self._queued)]:
            self._send(node, self._queued.popleft())

    def _receive(self, node: int, requests: Pack, reply: Message) -> None:
        if reply.has_error() and reply.error.code == wire.STORAGE_FAILED:
            raise RunError(
                f"{printable(reply.error.reason or '')} Restore the file or free the disk, and "
                f"resume the run. {GO_ON.format('that client')}"
            )
        if reply.has_error() and reply.error.code == ErrorCode.MOD_FAILED_PRECONDITION:
            raise InputError(printable(reply.error.reason or ""))
        if reply.has_error():
            # The ClientApp reports its clients' failures inside the pack, so this is the worker's.
            # Flower never replaces one, and would go on sending work to it.
            raise WorkerLostError(f"A worker died: {printable(reply.error.reason or 'no reason')}")
        notes = reply.content.config_records.get(wire.NOTES)
        if notes:
            for text in cast(list[str], notes[wire.NOTES]):
                self._note(text)
        self._dispatch()
        super()._receive(node, requests, reply)


def balance(costs: Mapping[str, int], count: int, room: int) -> list[list[str]]:
    """Share the names among `count` packs of at most `room`, so that their costs are even.

    The dearest name goes first, each into the cheapest pack that has room.
    """
    packs: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        load, index = heapq.heappop(loads)
        packs[index].append(name)
        if len(packs[index]) < room:
            heapq.heappush(loads, (load + costs[name], index))
    return packs


def _one_kind_and_one_a_client(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield runs of messages that are of one type and all for different clients."""
    group: dict[int, Message] = {}
    kind = None
    for message in messages:
        node = message.metadata.dst_node_id
        if group and (node in group or message.metadata.message_type != kind):
            yield list(group.values())
            group = {}
        group[node] = message
        kind = message.metadata.message_type
    if group:
        yield list(group.values())
