"""A Grid with one node a client, over a real Grid with any number of nodes."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedmeadow.common import wire
from fedmeadow.common.config import Experiment
from fedmeadow.common.config_file import read_tables
from fedmeadow.common.errors import RunError
from fedmeadow.common.handshake import BRIEF, ROSTER, Brief, Roster
from fedmeadow.common.models.build import build_model
from fedmeadow.common.packing import Parcels, pack, unpack
from fedmeadow.server.base_grid import BaseGrid, stamp
from fedmeadow.strategies.exchange import exchange, wait_for_nodes
from fedmeadow.strategies.experiment import make_settings
from fedmeadow.strategies.scene import Scene

# A pack's replies are held in memory together, so this bounds the server's memory for each node.
PACK_BYTES = 96 << 20
_FIRST_CLIENT = 1000  # the lowest ids are Flower's own
_OVERHEAD = 20  # a client's fixed cost, in examples

Pack = dict[str, Message]  # by client name


class ClientGrid(BaseGrid):
    """Packs the messages to clients into a few for the nodes, and unpacks the replies."""

    def __init__(self, grid: Grid, experiment: Experiment, state_folder: Path) -> None:
        super().__init__(grid.run)
        self._grid = grid
        self._seed = experiment.seed
        brief = Brief(run=uuid4().hex, experiment=experiment, state_folder=str(state_folder))
        self._brief = ConfigRecord({BRIEF: brief.model_dump_json()})
        self.roster = self._describe()
        active = [name for name, samples in self.roster.samples.items() if samples]
        if not active:
            raise RunError("No client has any training examples.")
        self._names = dict(enumerate(active, start=_FIRST_CLIENT))
        limits = {name: self.roster.limits[name] for name in active}
        self._scene = Scene(experiment, self.roster.model, limits)
        self._queued: deque[Pack] = deque()
        self._sent: dict[str, tuple[int, Pack]] = {}  # by the real message's id, with its node
        self._arrived: dict[str, Message] = {}

    def initial_arrays(self) -> ArrayRecord:
        """The experiment's model, freshly initialised from its seed."""
        return wire.to_record(build_model(self.roster.model, self._seed).arrays())

    def client_names(self) -> dict[int, str]:
        return dict(self._names)

    def scene(self) -> Scene:
        return self._scene

    def get_node_ids(self) -> Iterable[int]:
        return list(self._names)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        ids = [stamp(message) for message in messages]
        self._queued.extend(self._packs(messages))
        self._dispatch()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for reply in self._grid.pull_messages(list(self._sent)) if self._sent else ():
            _, requests = self._sent.pop(reply.metadata.reply_to_message_id)
            self._dispatch()
            self._arrived |= _unpack_replies(requests, reply)
        return [self._arrived.pop(key) for key in message_ids if key in self._arrived]

    def _describe(self) -> Roster:
        """Every node is asked, so that all of them load their data before round 1."""
        content = RecordDict({BRIEF: self._brief})
        nodes = wait_for_nodes(self._grid, 1)
        requests = [Message(content, node, wire.DESCRIBE) for node in nodes]
        replies = list(exchange(self._grid, requests, timeout=None))
        for reply in replies:
            if reply.has_error():
                raise RunError(f"A node could not load the experiment: {reply.error.reason}")
        return Roster.model_validate_json(str(replies[0].content[ROSTER][ROSTER]))

    def _packs(self, messages: list[Message]) -> Iterator[Pack]:
        """Packs of even work, one a node if memory allows. No result depends on the packing."""
        nodes = len(wait_for_nodes(self._grid, 1))
        for group in _one_kind_and_one_a_client(messages):
            named = {self._names[message.metadata.dst_node_id]: message for message in group}
            room = max(PACK_BYTES // max(*(_reply_bytes(m.content) for m in group), 1), 1)
            count = min(nodes * math.ceil(len(group) / room / nodes), len(group))
            costs = {name: self.roster.samples[name] + _OVERHEAD for name in named}
            for names in balance(costs, count, room):
                yield {name: named[name] for name in names}

    def _dispatch(self) -> None:
        """Give each idle node the next pack."""
        if not self._queued:
            return
        busy = {node for node, _ in self._sent.values()}
        for node in sorted(set(self._grid.get_node_ids()) - busy)[: len(self._queued)]:
            requests = self._queued.popleft()
            content = pack({name: message.content for name, message in requests.items()})
            content[BRIEF] = self._brief
            kind = next(iter(requests.values())).metadata.message_type
            [message_id] = self._grid.push_messages([Message(content, node, kind)])
            self._sent[message_id] = (node, requests)


def connect(
    grid: Grid,
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    state_folder: str | Path,
) -> ClientGrid:
    """An experiment's clients as a Grid, for any Strategy. `grid`'s nodes run our ClientApp.

    The experiment sets the data, the model and local training; your Strategy sets the rest.
    Clients keep their private state under `state_folder`.
    """
    tables = read_tables(None if experiment is None else Path(experiment), overrides or {})
    return ClientGrid(grid, make_settings(tables), Path(state_folder).resolve())


def balance(costs: Mapping[str, int], count: int, room: int) -> list[list[str]]:
    """Dearest first, each into the cheapest of `count` packs that has room."""
    packs: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        load, index = heapq.heappop(loads)
        packs[index].append(name)
        if len(packs[index]) < room:
            heapq.heappush(loads, (load + costs[name], index))
    return packs


def _one_kind_and_one_a_client(messages: list[Message]) -> Iterator[list[Message]]:
    group: dict[int, Message] = {}
    kind = None
    for message in messages:
        node = message.metadata.dst_node_id
        if group and (node in group or message.metadata.message_type != kind):
            yield list(group.values())
            group = {}
        group[node], kind = message, message.metadata.message_type
    if group:
        yield list(group.values())


def _reply_bytes(request: RecordDict) -> int:
    """A reply is taken to be as large as its request, unless the request says otherwise."""
    hint = request.config_records.get(wire.CONFIG, ConfigRecord()).get(wire.REPLY_BYTES)
    return hint if isinstance(hint, int) else wire.array_bytes(request)


def _unpack_replies(requests: Pack, reply: Message) -> dict[str, Message]:
    parcels: Parcels = {} if reply.has_error() else unpack(reply.content)
    lost = reply.error.reason if reply.has_error() else None
    replies = {}
    for name, request in requests.items():
        parcel = parcels.get(name, lost or "its node did not answer for it")
        replies[request.metadata.message_id] = (
            Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, parcel), reply_to=request)
            if isinstance(parcel, str)
            else Message(parcel, reply_to=request)
        )
    return replies
