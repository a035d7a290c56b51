"""The server's half of a secure sum. It learns the total of the clients' answers, and no one's."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from flwr.app import Message, RecordDict
from flwr.common.secure_aggregation.crypto.shamir import combine_shares

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.errors import RunError
from fedmeadow.common.privacy import masks, secure_steps
from fedmeadow.common.privacy.secure_encoding import (
    WORD,
    WORD_BYTES,
    count_words,
    from_bytes,
    from_words,
    shapes_digest,
)
from fedmeadow.common.privacy.secure_steps import ByPeer, Keys, Masked, Said, Step, read_reply
from fedmeadow.common.privacy.secure_terms import (
    check_cohort,
    groups_for,
    site_threshold,
    threshold_for,
)
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import MALFORMED
from fedmeadow.common.protocol.messages import Request, TrainRequest
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.exchange import (
    Attendance,
    MissingAnswersError,
    TooFewRepliesError,
    exchange,
)
from fedmeadow.strategies.rounds.sampling import Names

S = TypeVar("S", bound=Said)


def secure_sum(
    context: RoundContext,
    task: str,
    clients: Names,
    requests: Mapping[str, Request],
    shapes: Shapes,
    of_all: bool = False,
) -> tuple[Arrays, Attendance]:
    """The total of the answers, which have these `shapes`, and who is in it.

    A total that would not be used stays masked: one below the quorum, or one that is to be `of_all`
    clients and lacks some. Asked again, it would give away the answer that makes the difference.
    """
    training = any(isinstance(request, TrainRequest) for request in requests.values())
    return _Sum(context, task, clients, of_all, training).total(requests, shapes)


def impossible(task: str, error: Exception) -> RunError:
    return RunError(
        f"The secure sum for {task} is impossible: {error}. It hides which client caused that."
    )


class _Sum:
    def __init__(
        self, context: RoundContext, task: str, clients: Names, of_all: bool, training: bool
    ) -> None:
        self._context = context
        self._task = task
        self._of_all = of_all
        federation = context.federation
        terms = context.privacy.threshold, bool(federation and federation.real)
        check_cohort(f"The secure sum for {task}", len(clients), terms[0])
        self._nodes = {name: node for node, name in clients.items()}
        self._groups = groups_for(self._nodes, *terms)
        self._threshold = threshold_for(len(clients), *terms)
        if federation and federation.real:
            sites = federation.experiment.partition.clients
            least = site_threshold(federation.experiment, sites, training)
            if len(clients) < least:
                raise TooFewRepliesError(
                    f"The secure sum for {task} needs {least} of the run's {sites} sites, and has "
                    f"{len(clients)}."
                )
            self._threshold = max(self._threshold, least)
        self._attendance = Attendance(asked=dict(clients))
        self._all_answered = False

    def total(self, requests: Mapping[str, Request], shapes: Shapes) -> tuple[Arrays, Attendance]:
        self._words = np.zeros(count_words(shapes), WORD)
        keys = self._collect_keys()
        sealed = self._collect_shares(keys)
        summed = self._collect_answers(sealed, requests, shapes)
        # Whoever is lost from here on is in the sum, and its peers hold what removes its mask.
        attendance = self._attendance
        self._all_answered = True
        self._attendance = replace(attendance, failures=dict(attendance.failures))
        shares = self._collect_open_shares(summed, keys, sealed)
        attendance.bytes_up = self._attendance.bytes_up
        attendance.bytes_down = self._attendance.bytes_down
        try:
            for name in sealed:
                self._remove_masks(name, summed, keys, shares)
            return from_words(self._words, shapes, len(summed)), attendance
        except MALFORMED as error:
            raise impossible(self._task, error) from None

    def _collect_keys(self) -> dict[str, Keys]:
        def step(name: str) -> Step:
            group = self._groups[name]
            clients = len(self._nodes)
            return secure_steps.Setup(group=group, threshold=self._threshold, clients=clients)

        return self._take(self._nodes, step, Keys)

    def _collect_shares(self, keys: Mapping[str, Keys]) -> dict[str, ByPeer]:
        def step(name: str) -> Step:
            return secure_steps.Share(keys={peer: keys[peer] for peer in self._near(name, keys)})

        def check(name: str, sent: ByPeer, _content: RecordDict) -> None:
            if {name, *sent.shares} != set(self._near(name, keys)):
                raise ValueError("its shares are not for its peers")

        return self._take(keys, step, ByPeer, check)

    def _collect_answers(
        self, sealed: Mapping[str, ByPeer], requests: Mapping[str, Request], shapes: Shapes
    ) -> dict[str, Masked]:
        def step(name: str) -> Step:
            senders = (peer for peer in self._near(name, sealed) if peer != name)
            return secure_steps.Mask(shares={peer: sealed[peer].shares[name] for peer in senders})

        def add(_name: str, sent: Masked, content: RecordDict) -> None:
            if sent.shapes != shapes_digest(shapes):
                raise ValueError("its masked answer has other arrays than were asked for")
            packed = wire.view_record(content.array_records[wire.MASKED])[wire.MASKED]
            self._words += from_bytes(packed, len(self._words))

        answers = self._take(sealed, step, Masked, add, requests)
        self._attendance.used = sorted(answers)
        self._attendance.require(self._task, self._context.quorum)
        return answers

    def _collect_open_shares(
        self, summed: Mapping[str, Masked], keys: Mapping[str, Keys], sealed: Collection[str]
    ) -> dict[str, ByPeer]:
        def confirm(name: str) -> Step:
            peers = self._near(name, summed)
            signatures = {peer: summed[peer].signature for peer in peers}
            return secure_steps.Confirm(summed=peers, signatures=signatures)

        signed: dict[str, bytes] = {}
        if any(own.certificate for own in keys.values()):  # or no signature could be checked
            confirmed = self._take(summed, confirm, secure_steps.Confirmed)
            signed = {name: own.signature for name, own in confirmed.items()}

        def unmask(name: str) -> Step:
            return secure_steps.Unmask(summed=self._near(name, summed), signatures=signed)

        def check(name: str, sent: ByPeer, _content: RecordDict) -> None:
            if sent.shares.keys() != set(self._near(name, sealed)):
                raise ValueError("its shares are not those of its peers")

        return self._take(signed or summed, unmask, ByPeer, check)

    def _remove_masks(
        self,
        name: str,
        summed: Collection[str],
        keys: Mapping[str, Keys],
        shares: Mapping[str, ByPeer],
    ) -> None:
        """A client's own mask if it is in the sum, and else those that its peers have with it."""
        peers = self._near(name, summed)
        if not peers:
            return
        holders = self._near(name, shares)
        self._require(holders, f" around {name}")
        secret = combine_shares([shares[peer].shares[name] for peer in holders[: self._threshold]])
        if name in summed:
            masks.add_own_mask(self._words, secret, -1)
            return
        for peer in peers:
            masks.add_pair_mask(self._words, name, secret, peer, keys[peer].for_masks)

    def _take(
        self,
        clients: Collection[str],
        step: Callable[[str], Step],
        reply: type[S],
        use: Callable[[str, S, RecordDict], None] = lambda _name, _sent, _content: None,
        requests: Mapping[str, Request] | None = None,
    ) -> dict[str, S]:
        """One step, and the replies of the clients that took it."""
        context = self._context
        whole = self._attendance
        encoder = self._context.encoder()
        this = Attendance({self._nodes[n]: n for n in sorted(clients)})
        replies = {}
        messages = []
        for node, name in this.asked.items():
            content = RecordDict()
            kind = wire.KEYS
            if requests:
                request = replace(requests[name], reply_bytes=WORD_BYTES * len(self._words))
                content = encoder.encode(request)
                kind = request.kind
            text = step(name).model_dump_json()
            content.update(wire.step_content(text))
            whole.bytes_down += wire.array_bytes(content, apart_from=wire.FROZEN) + len(text)
            messages.append(Message(content, node, kind))

        def read(name: str, content: RecordDict) -> None:
            whole.bytes_up += len(text := wire.step_in(content))
            sent = read_reply(reply, text)
            use(name, sent, content)
            replies[name] = sent

        this.collect(exchange(context.grid, messages, context.timeout), read)
        whole.bytes_up += this.bytes_up
        whole.failures |= this.failures
        can_go_on = self._all_answered and len(replies) >= self._threshold
        if self._of_all and this.failures and not can_go_on:
            raise MissingAnswersError(whole.failures)
        self._require(replies)
        return replies

    def _require(self, left: Collection[str], where: str = "") -> None:
        if len(left) < self._threshold:
            raise TooFewRepliesError(
                f"Too few clients finished the secure sum for {self._task}: {len(left)}{where}, "
                f"and its threshold is {self._threshold}. "
                f"{list_failures(self._attendance.failures)}."
            )

    def _near(self, name: str, among: Collection[str]) -> list[str]:
        return [peer for peer in self._groups[name] if peer in among]
