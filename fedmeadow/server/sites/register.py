"""Which node holds which site. A node is asked who it is when it appears, and after any fault."""

import math
import time
from collections.abc import Callable, Collection
from typing import Literal

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from pydantic import ValidationError

from fedmeadow import __version__
from fedmeadow.common.errors import UnfitError, WorkerLostError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import (
    REFUSAL,
    ROSTER,
    SETUP,
    SITE_INFO,
    Roster,
    RunSetup,
    SiteInfo,
)
from fedmeadow.common.text import printable, some
from fedmeadow.server.store.status_file import SiteState

_LOOK_EVERY = 0.5
_ASK_AGAIN_AFTER = 20.0
_APP_FAILED = (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, ErrorCode.LOAD_CLIENT_APP_EXCEPTION)
_DEAD_ACTOR = "ray.exceptions."  # how a simulation's error reply names the class of Ray's error


class Register:
    """The register asks each node who it is, admits or refuses it, and knows who is absent.

    `infos` are the sites of a run that resumes. If there are any, no other site is admitted.
    """

    def __init__(
        self, grid: Grid, setup: RunSetup, infos: dict[str, SiteInfo], note: Callable[[str], None]
    ) -> None:
        self._grid = grid
        self._note = note
        self._question = ConfigRecord({SETUP: setup.model_dump_json()})
        self._ttl = setup.experiment.faults.site_deadline
        self._hidden = setup.experiment.privacy.hides_clients or setup.describes
        self._keeps_columns = setup.as_0_3
        self.image_size = setup.experiment.data.image_size
        self.infos = dict(infos)  # the run's sites, present or not
        self.nodes: dict[str, int] = {}  # those that are present
        self.rosters: dict[int, Roster] = {}  # from the nodes of a simulation
        self.refused: dict[int, str] = {}
        self.unvouched: set[str] = set()  # sites that have only their own word for their name
        self.started = False
        self._closed = bool(infos)
        self._asked: dict[str, int] = {}  # nodes, by message id
        self._vouched: dict[int, str] = {}  # the names under which nodes were authenticated
        self._not_before: dict[int, float] = {}
        self._absent_since = dict.fromkeys(infos, time.monotonic())
        self._looked = -math.inf
        self.last_reply: dict[str, float] = {}  # by the wall clock, like the next
        self._opened = time.time()
        self._why_absent: dict[str, str] = {}

    @property
    def pending(self) -> bool:
        """Whether some node has yet to say who it is."""
        return bool(self._asked)

    def start(self) -> None:
        """Mark the run as begun. From here on, only its own sites are admitted."""
        self._closed = self.started = True

    def states(self, expected: Collection[str] = ()) -> dict[str, SiteState]:
        """Return each site's state. Until the run starts, `expected` sites count as awaited."""
        # Another thread calls this, so it copies whatever it iterates over.
        vouched = dict(self._vouched)
        asked = dict(self._asked)
        refused = dict(self.refused)
        loading = {vouched.get(node) for node in asked.values()}
        reasons = self._why_absent | {vouched.get(node, ""): why for node, why in refused.items()}
        states = {}
        for name in {*expected, *dict(self.infos), *filter(None, vouched.values())}:
            last_reply = self.last_reply.get(name)
            if name in self.nodes:
                states[name] = SiteState(state="idle", last_reply=last_reply)
                continue
            away: Literal["absent", "not joined"] = "absent" if name in self.infos else "not joined"
            states[name] = SiteState(
                state="loading" if name in loading else away,
                awaited_since=None if self.started else self._opened,
                last_reply=last_reply,
                reason=reasons.get(name),
            )
        return states

    def poll(self) -> None:
        """Notice the nodes that have gone, ask new ones who they are, and read their answers."""
        if self.started and time.monotonic() - self._looked < _LOOK_EVERY:
            return
        self._looked = time.monotonic()
        self._vouched = {node.node_id: node.name for node in self._grid.get_nodes()}
        for node in set(self.nodes.values()) - self._vouched.keys():
            self.lose(node, "its connection was lost")
        self._asked = {key: node for key, node in self._asked.items() if node in self._vouched}
        self.refused = {node: why for node, why in self.refused.items() if node in self._vouched}
        known = {*self.nodes.values(), *self._asked.values(), *self.rosters}
        for node in sorted(self._vouched.keys() - known):
            if self._looked >= self._not_before.get(node, -math.inf):
                content = RecordDict({SETUP: self._question})
                question = Message(content, node, wire.DESCRIBE, ttl=self._ttl)
                self._asked |= {key: node for key in self._grid.push_messages([question]) if key}
        if not self._asked:
            return
        for reply in self._grid.pull_messages(list(self._asked)):
            asked = self._asked.pop(reply.metadata.reply_to_message_id, None)
            if asked is not None:
                self._consider(asked, reply)

    def lose(self, node: int, reason: str, graceful: bool = True) -> None:
        """Mark the node's site as absent. Unless `graceful`, it is not waited for at all."""
        for name in [name for name, held in self.nodes.items() if held == node]:
            del self.nodes[name]
            self._absent_since[name] = time.monotonic() if graceful else -math.inf
            if not self._closed:
                del self.infos[name]
            self._why_absent[name] = printable(reason).rstrip(".")
            self._note(f"{name} is absent: {self._why_absent[name]}.")

    def absent_for(self, name: str) -> float:
        """Return the seconds for which a site has been absent, or -inf if it is present."""
        return -math.inf if name in self.nodes else time.monotonic() - self._absent_since[name]

    def await_absent(self, grace: float) -> None:
        """Begin the grace period of every absent site anew."""
        self.poll()
        absent = sorted(self.infos.keys() - self.nodes.keys())
        if absent:
            self._absent_since |= dict.fromkeys(absent, time.monotonic())
            self._note(f"Waiting up to {grace:g} s for {some(absent)}, to end the run with them.")

    def _consider(self, node: int, reply: Message) -> None:
        """Admit or refuse a node by its answer."""
        if reply.has_error():
            reason = printable(reply.error.reason or f"error {reply.error.code}")
            if reply.error.code not in _APP_FAILED:
                if _DEAD_ACTOR in reason:  # Flower never replaces one
                    raise WorkerLostError(f"A worker died: {reason}")
                self._not_before[node] = time.monotonic() + 2
            elif self._closed:
                self._refuse(node, reason)
            else:
                raise UnfitError(reason)
            return
        try:
            if ROSTER in reply.content and not self._vouched[node]:
                self.rosters[node] = Roster.model_validate_json(str(reply.content[ROSTER][ROSTER]))
                return
            info = SiteInfo.model_validate_json(str(reply.content[SITE_INFO][SITE_INFO]))
        except (KeyError, ValidationError):
            self._refuse(node, f"{self._vouched[node] or 'a node'} did not describe a site")
            return
        if self._keeps_columns and info.name in self.infos:
            # A site no longer sends the report from which this run's encoding was made.
            info = info.model_copy(update={"inputs": self.infos[info.name].inputs})
        objection = self._objection(info, self._vouched[node])
        if objection:
            self._refuse(node, objection)
            content = RecordDict({REFUSAL: ConfigRecord({REFUSAL: objection})})
            self._grid.push_messages([Message(content, node, wire.REFUSE, ttl=self._ttl)])
            return
        if self._closed:  # the widths were assigned by the limits of then
            info = info.model_copy(update={"limit": self.infos[info.name].limit})
        self.infos[info.name] = info
        self.nodes[info.name] = node
        self.last_reply[info.name] = time.time()
        self.refused.pop(node, None)
        if not self._vouched[node]:
            self.unvouched.add(info.name)
        if self.started:
            self._note(f"{info.name} is back.")

    def _objection(self, info: SiteInfo, vouched: str) -> str | None:
        """Return why a site may not take part, or None if it may."""
        name = info.name
        if vouched and vouched != name:
            return f"the node with the key of {vouched} calls itself {name}"
        if not vouched and name in self._vouched.values():
            return f"a node without the key of {name} calls itself so"
        if name in self.nodes:
            return f"a second node calls itself {name}"
        if info.version != __version__:
            return f"{name} runs FedMeadow {printable(info.version)}, and the server {__version__}"
        if info.counts is None and not self._hidden:
            return f"{name} did not count its examples"
        if self._closed and name not in self.infos:
            return f"{name} was not there when this run began"
        change = _change(self.infos[name], info) if self._closed else None
        if change:
            lost = ", or it has lost the digest key in its state folder" if self._hidden else ""
            return f"the data of {name} has changed since this run began, in its {change}{lost}"
        return None

    def _refuse(self, node: int, reason: str) -> None:
        self._not_before[node] = time.monotonic() + _ASK_AGAIN_AFTER
        if self.refused.get(node) != reason:
            self.refused[node] = reason
            self._note(f"Refused: {reason.rstrip('.')}.")


def _change(old: SiteInfo, new: SiteInfo) -> str | None:
    """Return the first thing in which a site's data differs from before, or None."""
    if old.classes != new.classes:
        return "class names"
    if old.data_digest != new.data_digest:
        return f"{new.modality.noun} or labels"
    if old.samples != new.samples or old.arrangement not in ("", new.arrangement):
        return "split"
    change = new.inputs.change_since(old.inputs)
    if change:
        return change
    if old.counts is None or new.counts is None:
        return None
    # Not the validation counts: earlier releases left a source's own validation split out.
    same = (old.counts.train, old.counts.test) == (new.counts.train, new.counts.test)
    return None if same else "counts by class"
