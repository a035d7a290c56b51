"""Serves the clients that one message names: a site's one, or a pack of simulated ones.

PyTorch is imported only by a request that needs it. Most steps of a secure sum do not.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import RecordDict

from fedmeadow.client.failures import said_in_full
from fedmeadow.client.mods import Respond
from fedmeadow.client.privacy.secure_share import SecureShare
from fedmeadow.client.site.journal import keep_scores
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import ExperimentError
from fedmeadow.common.privacy.disclosure import disclosure_for
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestDecoder, encode_reply
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.common.protocol.messages import (
    QueryReply,
    QueryRequest,
    ReleaseReply,
    ReleaseRequest,
    Reply,
    Request,
    TrainRequest,
)
from fedmeadow.common.site_names import folder_name

if TYPE_CHECKING:
    from fedmeadow.client.training.node_sum import NodeSum
    from fedmeadow.client.training.pack_models import PackModels
    from fedmeadow.client.worker import ClientData
    from fedmeadow.common.training.loop import Trainer

_FEWEST_TO_SUM = 2  # a sum is twice the size of a model
_FEWEST_TO_SHARE = 3  # a start that is kept for later clients is a copy more


@dataclass(frozen=True)
class _Turn:
    """A client's place in its pack. Those that train at once have different slots."""

    name: str
    slot: int = 0
    trainer: "Trainer | None" = None


class Node:
    """Answers one message.

    Args:
        setup: The run that it is of.
        site: The real site, or None for simulated clients.
        through_mods: Takes a client's request through the app's mods to the given function.
        may_sum: Whether the clients' deltas may be added up here. A mod must see each by itself.
    """

    def __init__(
        self,
        setup: RunSetup,
        site: SiteSettings | None,
        through_mods: Callable[[RecordDict, Respond], RecordDict],
        may_sum: bool,
    ) -> None:
        self._through_mods = through_mods
        self._may_sum = may_sum
        self._setup = setup
        self._site = site
        self._disclosure = disclosure_for(setup.experiment.privacy)
        self._decoder = RequestDecoder()
        self._pack_size = 0
        self._sum: NodeSum | None = None
        self._models: PackModels | None = None

    def respond(
        self, kind: str, requests: Mapping[str, tuple[RecordDict, Arrays]]
    ) -> dict[str, RecordDict | Exception]:
        """Return each client's reply or its error, given its request and its frozen arrays."""
        replies: dict[str, RecordDict | Exception] = {}
        self._pack_size = len(requests)
        names = list(requests)

        def serve(name: str, slot: int = 0, trainer: "Trainer | None" = None) -> None:
            content, frozen = requests[name]
            respond = partial(self._respond, _Turn(name, slot, trainer), kind, frozen)
            try:
                replies[name] = self._through_mods(content, respond)
            except Exception as error:  # it costs no other client its reply
                replies[name] = error

        if kind == TrainRequest.kind and len(names) > 1:
            from fedmeadow.client.training.together import train_together

            train_together(partial(serve, name) for name in names)
        else:
            for name in names:
                serve(name)
        if self._sum:
            replies |= self._sum.replies()
        return {name: replies[name] for name in names}

    def folder(self, name: str) -> Path:
        """Return the folder in which a client keeps its files of this run."""
        if self._site:
            return self._site.state_folder / self._setup.run
        return _simulated_folder(self._setup.state_folder, name)

    def _respond(self, turn: _Turn, kind: str, frozen: Arrays, content: RecordDict) -> RecordDict:
        site = self._site
        if site:
            if turn.name != site.name:
                raise ExperimentError(
                    f"This message is for {turn.name}, and this site is {site.name}."
                )
            site.check_privacy(self._setup.experiment)
        share = SecureShare(turn.name, self.folder(turn.name), site, self._setup)
        if kind == wire.KEYS:
            return share.take_step(content)
        request = self._decoder.decode(kind, content, frozen)
        if wire.SECURE in content:
            return share.mask(kind, content, frozen, partial(self._dense_reply, turn, request))
        share.check_may_go_unmasked(request)
        if self._setup.describes:
            return encode_reply(QueryReply(self._of_cohort(turn, request)))
        data = self._data(turn.name, request)
        may_sum = self._may_sum and self._pack_size >= _FEWEST_TO_SUM
        if isinstance(request, TrainRequest) and request.sum_on_node and may_sum:
            from fedmeadow.client.training.node_sum import NodeSum

            self._sum = self._sum or NodeSum(content.array_records[wire.ARRAYS], self._pack_size)
            self._reply(turn, data, request, self._sum)
            return RecordDict()  # the sum has the reply, once all its clients have trained
        reply = self._reply(turn, data, request)
        if isinstance(reply, ReleaseReply):
            reply = self._disclosure.of_release(reply)
        return encode_reply(reply)

    def _dense_reply(self, turn: _Turn, request: Request, least_summed: int) -> Arrays:
        from fedmeadow.client.privacy.dense_reply import to_dense
        from fedmeadow.strategies.channel.base import ArraySum

        if self._setup.describes:
            return ArraySum.to_dense(self._of_cohort(turn, request))
        data = self._data(turn.name, request, least_summed)
        return to_dense(data, request, self._reply(turn, data, request))

    def _of_cohort(self, turn: _Turn, request: Request) -> Arrays:
        from fedmeadow.client.cohort import answer

        return answer(self._setup, self._site, turn.name, self.folder(turn.name), request)

    def _reply(
        self, turn: _Turn, data: "ClientData", request: Request, total: "NodeSum | None" = None
    ) -> Reply:
        from fedmeadow.client.privacy.dense_reply import answer_census
        from fedmeadow.client.privacy.private_client import client_type
        from fedmeadow.client.training.pack_models import PackModels
        from fedmeadow.common.device import using_threads

        if isinstance(request, QueryRequest) and not json.loads(request.parts):  # no method asks
            return answer_census(data, request)
        models = None
        if turn.slot or self._pack_size >= _FEWEST_TO_SHARE:
            self._models = self._models or PackModels(data.worker)
            models = partial(self._models.model, turn.slot)
        experiment = data.worker.experiment
        with using_threads(experiment.train.threads):
            client = client_type(experiment.privacy)(data, models)
            match request:
                case TrainRequest():
                    return client.train(request, turn.trainer, total)
                case QueryRequest():
                    return client.answer(request)
                case ReleaseRequest():
                    reply = client.release(request)
                case _:
                    return client.score(request)
        is_withheld = self._disclosure.of_release(reply) is not reply
        if self._site or is_withheld:
            keep_scores(data.folder, reply.metrics)
        return reply

    def _data(self, name: str, request: Request, least_summed: int = 1) -> "ClientData":
        from fedmeadow.client.worker import ClientData, worker_for
        from fedmeadow.common.device import using_threads

        if self._site:
            with said_in_full():
                self._site.check_request(request, masked=least_summed > 1)
            self._site.check_description(self._setup)
        with using_threads(self._setup.experiment.train.threads):
            worker = worker_for(self._setup, self._site)
        return ClientData(name, worker, self.folder(name), least_summed)


@lru_cache(1 << 14)
def _simulated_folder(parent: str, client: str) -> Path:
    return Path(parent) / folder_name(client)
