"""Sending messages over any Grid, and taking the replies one at a time."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from logging import INFO, WARNING
from typing import Protocol, TypeVar, runtime_checkable

from flwr.app import Message, RecordDict
from flwr.common.logger import log
from flwr.serverapp import Grid

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import MALFORMED, RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.messages import Request
from fedmeadow.common.text import list_failures, printable
from fedmeadow.strategies.contract.federation_info import FederationInfo

NODE_WAIT_SECONDS = 120.0
_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25
T = TypeVar("T")
# It yields its messages, is sent their replies, and returns its result. So one function serves both
# our loop and Flower's, which makes two calls of it.
Exchange = Generator[list[Message], Iterable[Message], T]


class TooFewRepliesError(RunError):
    """An exchange ended below its quorum. Unlike a dead worker, a caller may get by without it."""


class MissingAnswersError(Exception):
    """The total is of no use without everyone's answer."""

    def __init__(self, failures: Mapping[str, str]) -> None:
        self.failures = dict(failures)


@runtime_checkable
class NamedGrid(Protocol):
    """A Grid whose nodes are FedMeadow's clients."""

    def client_names(self) -> dict[int, str]: ...

    def federation(self) -> FederationInfo: ...

    def frozen(self) -> FrozenArrays: ...

    def forget(self, message_ids: set[str]) -> None: ...

    def absent(self) -> set[str]: ...

    def await_absent(self) -> None: ...


def log_note(text: str) -> None:
    log(INFO, "%s", printable(text, len(text)))


def log_warning(text: str) -> None:
    log(WARNING, "%s", printable(text, len(text)))


def quorum_of(asked: int, share: float) -> int:
    return max(math.ceil(share * asked - 1e-9), 1)


def wait_for_nodes(grid: Grid, count: int, seconds: float = NODE_WAIT_SECONDS) -> list[int]:
    deadline = time.monotonic() + seconds
    while len(nodes := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > deadline:
            raise RunError(f"Only {len(nodes)} of {count} nodes joined within {seconds:g} s.")
        time.sleep(0.05)
    return nodes


def client_names(grid: Grid, at_least: int) -> dict[int, str]:
    """By node id. Other people's clients have no name, so their node id stands in."""
    if isinstance(grid, NamedGrid):
        return grid.client_names()
    return {node: str(node) for node in wait_for_nodes(grid, at_least)}


def federation_info(grid: Grid) -> FederationInfo | None:
    return grid.federation() if isinstance(grid, NamedGrid) else None


def absent_clients(grid: Grid) -> set[str]:
    return grid.absent() if isinstance(grid, NamedGrid) else set()


def exchange(grid: Grid, messages: Iterable[Message], timeout: float | None) -> Iterator[Message]:
    """Yield replies as they arrive. Only these messages' replies are ever asked for."""
    waiting = set(grid.push_messages(list(messages)))
    start = time.monotonic()
    while waiting:
        for reply in grid.pull_messages(list(waiting)):
            waiting.discard(reply.metadata.reply_to_message_id)
            yield reply
        waited = time.monotonic() - start
        if not waiting or (timeout is not None and waited > timeout):
            if waiting and isinstance(grid, NamedGrid):
                grid.forget(waiting)
            return
        time.sleep(min(max(waited / 200, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def complete(steps: Exchange[T], replies: Iterable[Message]) -> T:
    try:
        steps.send(replies)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("an exchange sends messages once")


def carry_out(steps: Exchange[T], grid: Grid, timeout: float | None) -> T:
    return complete(steps, exchange(grid, next(steps), timeout))


@dataclass
class Attendance:
    """Who was asked, whose reply was used, and why the others' were not."""

    asked: dict[int, str] = field(default_factory=dict)  # names by node id
    used: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)  # drawn, but known to be absent
    bytes_down: int = 0
    bytes_up: int = 0
    held: Array | None = (
        None  # the used clients' examples of each class, if only the total is known
    )

    def address(
        self, clients: Mapping[int, str], requests: Mapping[str, Request], encoder: RequestEncoder
    ) -> list[Message]:
        messages = []
        for node, name in clients.items():
            self.asked[node] = name
            content = encoder.encode(requests[name])
            self.bytes_down += wire.array_bytes(content, apart_from=wire.FROZEN)
            messages.append(Message(content, node, requests[name].kind))
        return messages

    def collect(self, replies: Iterable[Message], use: Callable[[str, RecordDict], None]) -> None:
        """Pass each reply to `use`, which refuses it by raising."""
        silent = dict(self.asked)
        for reply in replies:
            name = silent.pop(reply.metadata.src_node_id, None)
            if name is None:
                continue
            if reply.has_error():
                self.failures[name] = reply.error.reason or f"error {reply.error.code}"
                continue
            self.bytes_up += wire.reply_size(reply.content)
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

    def require(self, task: str, quorum: float = 0.0) -> None:
        if not self.used:
            raise TooFewRepliesError(f"No usable reply to {task}. {list_failures(self.failures)}.")
        if len(self.used) < (needed := quorum_of(len(self.asked), quorum)):
            raise TooFewRepliesError(
                f"{len(self.used)} of {len(self.asked)} replies to {task} are usable, and "
                f"faults.quorum asks for {needed}. {list_failures(self.failures)}."
            )
