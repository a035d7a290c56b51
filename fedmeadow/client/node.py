"""Serves the clients that one message names: a site's one, or a pack of simulated ones."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import RecordDict

from fedmeadow.client.failures import said_in_full
from fedmeadow.client.privacy.secure_share import SecureShare
from fedmeadow.client.site.journal import keep_scores
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import ExperimentError, PrivacyError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestDecoder, encode_reply
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.common.protocol.messages import (
    EvaluateRequest,
    QueryRequest,
    ReleaseReply,
    ReleaseRequest,
    Reply,
    Request,
    TrainRequest,
)
from fedmeadow.common.site_names import folder_name

if TYPE_CHECKING:
    from fedmeadow.client.numpy_client import MeadowClient
    from fedmeadow.client.training.node_sum import NodeSum
    from fedmeadow.client.training.pack_models import PackModels
    from fedmeadow.client.worker import ClientData
    from fedmeadow.common.training.loop import Trainer

_FEWEST_TO_SHARE = 3  # a start that is kept for later clients is a copy more


class Node:
    """PyTorch is imported only by a request that needs it; most steps of a secure sum do not."""

    def __init__(self, setup: RunSetup, site: SiteSettings | None) -> None:
        self._setup = setup
        self._site = site
        self._privacy = setup.experiment.privacy
        self._decoder = RequestDecoder()
        self._clients = 0
        self._sum: NodeSum | None = None

    def respond(
        self, kind: str, requests: Mapping[str, tuple[RecordDict, Arrays]]
    ) -> dict[str, RecordDict | Exception]:
        """Each request comes with its frozen arrays. One's failure costs no other its reply."""
        replies: dict[str, RecordDict | Exception] = {}
        self._clients = len(requests)
        names = list(requests)

        def serve(name: str, slot: int, trainer: "Trainer | None" = None) -> None:
            try:
                replies[name] = self._respond(name, kind, *requests[name], slot, trainer)
            except Exception as error:
                replies[name] = error

        size = self._setup.experiment.train.batch_clients if kind == TrainRequest.kind else 1
        for batch in (names[at : at + size] for at in range(0, len(names), size)):
            if len(batch) == 1:
                serve(batch[0], 0)
            else:
                from fedmeadow.client.training.together import train_together

                train_together([partial(serve, name, slot) for slot, name in enumerate(batch)])
        if self._sum:
            self._sum.attach()
        return {name: replies[name] for name in names}

    def folder(self, name: str) -> Path:
        if self._site:
            return self._site.state_folder / self._setup.run
        return Path(self._setup.state_folder) / folder_name(name)

    def _respond(
        self,
        name: str,
        kind: str,
        content: RecordDict,
        frozen: Arrays,
        slot: int,
        trainer: "Trainer | None",
    ) -> RecordDict:
        if self._site and name != self._site.name:
            raise ExperimentError(
                f"This message is for {name}, and this site is {self._site.name}."
            )
        if self._site:
            self._site.terms.check_privacy(self._setup.experiment)
        share = SecureShare(name, self.folder(name), self._site, self._setup)
        if kind == wire.KEYS:
            return share.take_step(content)
        request = self._decoder.decode(kind, content, frozen)
        if wire.SECURE in content:
            answer = partial(self._dense_reply, name, request, slot, trainer)
            return share.mask(kind, content, frozen, answer)
        self._check_may_go_unmasked(request)
        data = self._data(name, request)
        # A sum is twice the size of a model, so it saves nothing for one client.
        if isinstance(request, TrainRequest) and request.sum_on_node and self._clients > 1:
            from fedmeadow.client.training.node_sum import NodeSum

            self._sum = self._sum or NodeSum(content.array_records[wire.ARRAYS])
            with self._client(data, slot, trainer is not None) as client:
                reply: Reply = client.train(request, trainer, self._sum)
            return self._sum.cover(name, encode_reply(reply))
        reply = self._reply(data, request, slot, trainer)
        stays = isinstance(reply, ReleaseReply) and self._privacy.hides_clients
        return encode_reply(ReleaseReply({}) if stays else reply)

    def _dense_reply(
        self, name: str, request: Request, slot: int, trainer: "Trainer | None", least_summed: int
    ) -> Arrays:
        from fedmeadow.client.privacy.dense_reply import to_dense

        data = self._data(name, request, least_summed)
        return to_dense(data, request, self._reply(data, request, slot, trainer))

    def _reply(
        self, data: "ClientData", request: Request, slot: int, trainer: "Trainer | None"
    ) -> Reply:
        if isinstance(request, QueryRequest) and not json.loads(request.parts):
            from fedmeadow.client.privacy.dense_reply import answer_census

            return answer_census(data, request)
        with self._client(data, slot, trainer is not None) as client:
            if isinstance(request, TrainRequest):
                return client.train(request, trainer)
            return self._kept(data.name, client.respond(request))

    def _check_may_go_unmasked(self, request: Request) -> None:
        """A release's reply is then empty. A dealt client's answer `for_all` is a total already."""
        is_total = isinstance(request, EvaluateRequest) and request.step and request.for_all
        harmless = isinstance(request, ReleaseRequest) or (is_total and not self._site)
        if self._privacy.secure and not harmless:
            raise PrivacyError(
                "Under privacy.secure a client answers only in a secure sum. A Strategy's own "
                "configure_train and configure_evaluate cannot ask for one."
            )

    def _kept(self, name: str, reply: Reply) -> Reply:
        if isinstance(reply, ReleaseReply) and (self._site or self._privacy.hides_clients):
            keep_scores(self.folder(name), reply.metrics)
        return reply

    def _data(self, name: str, request: Request, least_summed: int = 1) -> "ClientData":
        from fedmeadow.client.site.description import check_description
        from fedmeadow.client.worker import ClientData, worker_for
        from fedmeadow.common.device import using_threads

        if self._site:
            with said_in_full():
                self._site.terms.check_request(request)
            check_description(self._setup, self._site)
        with using_threads(self._setup.experiment.train.threads):
            worker = worker_for(self._setup, self._site)
        return ClientData(name, worker, self.folder(name), least_summed)

    @contextmanager
    def _client(self, data: "ClientData", slot: int, batched: bool) -> Iterator["MeadowClient"]:
        from fedmeadow.client.numpy_client import MeadowClient
        from fedmeadow.client.privacy.private_client import PrivateClient
        from fedmeadow.common.device import using_threads

        with using_threads(self._setup.experiment.train.threads):
            shares = batched or self._clients >= _FEWEST_TO_SHARE
            kind = PrivateClient if data.worker.experiment.privacy.epsilon else MeadowClient
            yield kind(data, partial(self._models.model, slot) if shares else None)

    @cached_property
    def _models(self) -> "PackModels":
        from fedmeadow.client.training.pack_models import PackModels
        from fedmeadow.client.worker import worker_for

        return PackModels(worker_for(self._setup, self._site))
