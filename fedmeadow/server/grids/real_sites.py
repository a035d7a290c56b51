"""Real sites: each message goes to the one node that holds its site, while that site is there."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import Roster, RunSetup
from fedmeadow.common.text import some
from fedmeadow.server.grids.packing import Pack, PackingGrid
from fedmeadow.server.grids.superlink import SuperLinkGrid
from fedmeadow.server.sites.register import Register
from fedmeadow.server.store.checkpoint import Membership
from fedmeadow.server.store.status_file import SiteState
from fedmeadow.strategies.channel.participation import quorum_of

_PAUSE = 0.05
_TELL_EVERY = 60.0


class SiteGrid(PackingGrid):
    """The Grid of real sites. A message that is lost is sent once more when its site is back.

    An absent site is waited for during `faults.grace`, and beyond only if too few sites are left.
    """

    def __init__(
        self,
        grid: Grid,
        setup: RunSetup,
        roster: Roster,
        register: Register,
        note: Callable[[str], None],
    ) -> None:
        super().__init__(grid, setup, roster, real=True)
        certified = {info.checks_peers for info in register.infos.values()}
        self._federation = replace(self._federation, can_mask=len(certified) == 1)
        self._register = register
        self._faults = setup.experiment.faults
        self.deadline = self.ttl = self._faults.site_deadline
        self._resent: set[str] = set()
        self._missing = 0  # replies, to reach the quorum of the latest exchange
        self._note = note
        self._awaited: dict[str, str] = {}  # the task of each site that has yet to answer it
        self._began = self._told = time.time()

    def membership(self) -> Membership:
        register = self._register
        return Membership(
            run=self.setup.run,
            image_size=register.image_size,
            cards=register.infos,
            pooled=self._federation.pooled,
        )

    def await_absent(self) -> None:
        self._register.await_absent(self._faults.grace)

    def dismiss(self) -> None:
        if isinstance(self._grid, SuperLinkGrid):  # `serve` hangs up instead
            self._grid.dismiss()

    def states(self) -> dict[str, SiteState]:
        """Return what each site is doing, for the status file."""
        states = self._register.states()
        for name, task in dict(self._awaited).items():
            state = "working" if states[name].state == "idle" else states[name].state
            changes = {"state": state, "task": task, "awaited_since": self._began}
            states[name] = states[name].model_copy(update=changes)
        return states

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        self._resent.clear()
        self._began = self._told = time.time()
        self._awaited = {}
        for message in messages:
            kind = message.metadata.message_type
            self._awaited[self._names[message.metadata.dst_node_id]] = wire.TASKS.get(kind, kind)
        self._missing = quorum_of(len(messages), self._faults.quorum)
        return super().push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._dispatch()
        sites = len(self._names)
        enough = sites - len(self.absent()) >= quorum_of(sites, self._faults.quorum)
        if not self._sent and (enough or self._missing <= 0):
            self._leave_out_the_absent()
        replies = list(super().pull_messages(message_ids))
        self._missing -= sum(not reply.has_error() for reply in replies)
        for reply in replies:
            self._awaited.pop(self._names[reply.metadata.src_node_id], None)
        now = time.time()
        if self._awaited and now - self._told >= _TELL_EVERY:
            self._told = now
            self._note(
                f"Waiting for {some(sorted(self._awaited))}, for {now - self._began:.0f} s now."
            )
        if not replies:
            # A quick reply is not kept waiting for a whole pause.
            time.sleep(min(abs(now - self._began) / 4, _PAUSE))
        return replies

    def absent(self) -> set[str]:
        grace = self._faults.grace
        return {name for name in self._names.values() if self._register.absent_for(name) >= grace}

    def forget(self, message_ids: set[str]) -> None:
        super().forget(message_ids)
        self._awaited = {}
        for key, (node, requests) in list(self._sent.items()):
            if not requests:
                del self._sent[key]
                self._register.lose(node, "it missed the deadline", graceful=False)

    def _packs(self, messages: list[Message]) -> Iterator[Pack]:
        return ({self._names[message.metadata.dst_node_id]: message} for message in messages)

    def _dispatch(self) -> None:
        """Queue again what was lost with its node, and give each idle site its next request."""
        self._register.poll()
        nodes = self._register.nodes
        for key, (node, requests) in list(self._sent.items()):
            if node not in nodes.values():
                del self._sent[key]
                self._retry(requests, "its connection was lost")
        for requests in list(self._queued):
            [name] = requests
            if name in nodes and all(node != nodes[name] for node, _ in self._sent.values()):
                self._queued.remove(requests)
                if not self._send(nodes[name], requests):
                    self._register.lose(nodes[name], "it could not be reached")
                    self._retry(requests, "it could not be reached")

    def _receive(self, node: int, requests: Pack, reply: Message) -> None:
        if reply.has_error() and reply.error.code != ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
            reason = reply.error.reason or f"error {reply.error.code}"
            self._register.lose(node, reason)
            self._retry(requests, reason)
        else:
            self._register.last_reply |= dict.fromkeys(requests, time.time())
            super()._receive(node, requests, reply)

    def _retry(self, requests: Pack, reason: str) -> None:
        """Queue a request for its second attempt, or fail it if it has had that."""
        [(name, request)] = requests.items()
        if name in self._resent:
            self._answer(request, reason)
        else:
            self._resent.add(name)
            self._queued.append(requests)

    def _leave_out_the_absent(self) -> None:
        absent = self.absent()
        for requests in list(self._queued):
            [(name, request)] = requests.items()
            if name in absent:
                self._queued.remove(requests)
                self._answer(request, "it is not connected")
