"""A SuperLink's Grid, on which no site can hold up another, and no message is lost unnoticed.

Flower's own waits inside `pull_messages` until an upload is whole. And a SuperNode drops a message
when its link breaks at the wrong moment, and tells nobody.
"""

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
from flwr.app import Error, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError
from flwr.superlink.grid.http_grid import HttpGrid

from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.pulling import pull_message, release_message
from fedmeadow.server.grids.base import BaseGrid
from fedmeadow.strategies.channel.clients import send

# All in seconds. A SuperLink spends tens of milliseconds on each request, so a long wait is polled
# less often.
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 1.0
_NODES_EVERY = 1.5
_FIRST_PING = 30.0
_FAREWELL = 8.0
_LOST = "a message was lost on its link"


@dataclass
class _Awaited:
    """A message whose reply has not been handed on yet.

    A node answers in order. So if it answers a later ping first, the message was lost.
    """

    sent: Metadata
    since: float
    next_ping: float  # in seconds since
    pings: set[str] = field(default_factory=set)
    arriving: bool = False
    overtaken: bool = False
    reply: Message | None = None

    @property
    def age(self) -> float:
        return time.monotonic() - self.since

    def hopeless(self) -> bool:
        return self.overtaken or self.age > self.sent.ttl

    def fail(self, code: int, reason: str) -> None:
        """Take an error as the reply."""
        sent = self.sent
        addresses = (sent.dst_node_id, SUPERLINK_NODE_ID, sent.message_id)
        metadata = Metadata(
            sent.run_id, "", *addresses, "", time.time(), sent.ttl, sent.message_type
        )
        self.reply = make_message(metadata, error=Error(code, reason))


class SuperLinkGrid(BaseGrid):
    """Flower's Grid, with each upload fetched by a thread, and pings for a silent node."""

    def __init__(self, grid: HttpGrid) -> None:
        super().__init__(grid.run)
        self._grid = grid
        self._runtime = grid._runtime_client
        self._awaited: dict[str, _Awaited] = {}
        self._looked = self._listed = -math.inf
        self._nodes: list[NodeInfo] = []

    def get_nodes(self) -> Iterable[NodeInfo]:
        if time.monotonic() - self._listed >= _NODES_EVERY:
            self._nodes = list(self._grid.get_nodes())
            self._listed = time.monotonic()
        return self._nodes

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        ids = list(self._grid.push_messages(messages))
        for key, message in zip(ids, messages, strict=False):
            if key:
                first_ping = min(_FIRST_PING, message.metadata.ttl / 4)
                self._awaited[key] = _Awaited(message.metadata, time.monotonic(), first_ping)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        asked = {key: self._awaited[key] for key in message_ids if key in self._awaited}
        pause = min((awaited.age / 15 for awaited in asked.values()), default=_LONGEST_PAUSE)
        if time.monotonic() - self._looked >= min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE):
            self._look()
            self._looked = time.monotonic()
        replies = {
            key: awaited.reply for key, awaited in asked.items() if awaited.reply is not None
        }
        for key, awaited in asked.items():
            if key not in replies:
                self._ping_if_late(awaited)
        # A late reply is not asked for any more, and would stay for ever.
        self._awaited = {
            key: awaited
            for key, awaited in self._awaited.items()
            if key not in replies and (key in asked or awaited.age < 2 * awaited.sent.ttl)
        }
        return list(replies.values())

    def dismiss(self) -> None:
        """Tell the sites that the run is over. A SuperLink delivers that only while it runs."""
        nodes = self.get_node_ids()
        endings = [Message(RecordDict(), node, wire.END, ttl=10 * _FAREWELL) for node in nodes]
        for _ in send(self, endings, _FAREWELL):
            pass

    def _look(self) -> None:
        """Begin to fetch the replies that have been announced, and fail the hopeless messages."""
        unanswered = {
            key: awaited for key, awaited in self._awaited.items() if awaited.reply is None
        }
        pinged = {ping: awaited for awaited in unanswered.values() for ping in awaited.pings}
        # Pings come first: a reply that preceded theirs is then among those found next.
        for key, tree, failed in self._announced(list(pinged)):
            pinged[key].pings.remove(key)
            pinged[key].overtaken |= not failed
            release_message(self._runtime, tree, SUPERLINK_NODE_ID, self.run.run_id)
        silent = {key: awaited for key, awaited in unanswered.items() if not awaited.arriving}
        for key, tree, _ in self._announced(list(silent)):
            silent[key].arriving = True
            threading.Thread(target=self._fetch, args=(silent[key], tree), daemon=True).start()
        for awaited in silent.values():
            if not awaited.arriving and awaited.hopeless():
                awaited.fail(
                    ErrorCode.MESSAGE_UNAVAILABLE, _LOST if awaited.overtaken else "no reply"
                )

    def _announced(self, ids: list[str]) -> list[tuple[str, ObjectTree, bool]]:
        """Return the replies whose upload has begun, and whether each is a SuperLink's error."""
        if not ids:
            return []
        found = self._runtime.PullMessages(PullAppMessagesRequest(message_ids=ids))
        replies = {
            reply.metadata.reply_to_message_id: (tree, reply.metadata.src_node_id)
            for reply, tree in zip(found.messages_list, found.message_object_trees, strict=True)
        }
        return [
            (key, tree, source == SUPERLINK_NODE_ID)
            for key, (tree, source) in replies.items()
            if key in ids
        ]

    def _ping_if_late(self, awaited: _Awaited) -> None:
        if awaited.age > awaited.next_ping and not awaited.hopeless():
            awaited.next_ping = 2 * awaited.age  # a ping may be lost too
            ping = Message(RecordDict(), awaited.sent.dst_node_id, wire.PING, ttl=awaited.sent.ttl)
            awaited.pings.update(filter(None, self._grid.push_messages([ping])))

    def _fetch(self, awaited: _Awaited, tree: ObjectTree) -> None:
        try:
            run = self.run.run_id
            reply = pull_message(self._runtime, tree, SUPERLINK_NODE_ID, run, awaited.hopeless)
            # The SuperLink has checked the announcement's addresses, but not the upload's.
            if reply.metadata.reply_to_message_id != awaited.sent.message_id:
                raise ValueError("it answers another message")
            awaited.reply = reply
        except ObjectPullError:
            awaited.fail(ErrorCode.MESSAGE_UNAVAILABLE, "its upload broke off")
        except Exception as error:
            awaited.fail(ErrorCode.UNKNOWN, f"its reply could not be read: {error}")
        else:
            # Afterwards, since deleting a model takes a SuperLink's database half a second.
            with suppress(httpx.HTTPError):
                release_message(self._runtime, tree, SUPERLINK_NODE_ID, run)


def without_blocking(grid: Grid) -> Grid:
    """Wrap a SuperLink's Grid in ours, and return any other Grid as it is."""
    return SuperLinkGrid(grid) if isinstance(grid, HttpGrid) else grid
