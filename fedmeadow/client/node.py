"""Serves the clients that one message names: a site's one, or a pack of simulated ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import RecordDict

from fedmeadow.client.settings import SiteSettings
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestDecoder, encode_reply
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.common.protocol.messages import QueryReply, Request, TrainRequest
from fedmeadow.common.site_names import folder_name

if TYPE_CHECKING:
    from fedmeadow.client.node_sum import NodeSum
    from fedmeadow.client.numpy_client import MeadowClient
    from fedmeadow.client.pack_models import PackModels
    from fedmeadow.common.training.loop import Trainer

_FEWEST_TO_SUM = 2  # a sum is twice the size of a model
_FEWEST_TO_SHARE = 3  # a start that is kept for later clients is a copy more


class Node:
    """PyTorch is imported only by a request that needs it; most steps of a secure sum do not."""

    def __init__(self, setup: RunSetup, site: SiteSettings | None) -> None:
        self._setup, self._site = setup, site
        self._decoder, self._clients = RequestDecoder(), 0
        self._sum: NodeSum | None = None

    def respond(
        self, kind: str, requests: Mapping[str, tuple[RecordDict, Arrays]]
    ) -> dict[str, RecordDict | Exception]:
        """Each request comes with its frozen arrays. One's failure costs no other its reply."""
        replies: dict[str, RecordDict | Exception] = {}
        self._clients, names = len(requests), list(requests)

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
                from fedmeadow.client.together import train_together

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
            raise InputError(f"This message is for {name}, and this site is {self._site.name}.")
        if wire.SECURE in content:
            return self._take_part_in_secure_sum(name, content, frozen)
        request = self._decoder.decode(kind, content, frozen)
        with self._client(name, request, slot, trainer is not None) as client:
            if not isinstance(request, TrainRequest):
                return encode_reply(client.respond(request))
            if not (request.sum_on_node and self._clients >= _FEWEST_TO_SUM):
                return encode_reply(client.train(request, trainer))

            from fedmeadow.client.node_sum import NodeSum

            self._sum = self._sum or NodeSum(content.array_records[wire.ARRAYS])
            return self._sum.cover(name, encode_reply(client.train(request, trainer, self._sum)))

    @contextmanager
    def _client(
        self, name: str, request: Request, slot: int = 0, batched: bool = False
    ) -> Iterator["MeadowClient"]:
        from fedmeadow.client.numpy_client import MeadowClient
        from fedmeadow.client.worker import ClientData, worker_for
        from fedmeadow.common.device import using_threads

        if self._site:
            self._site.terms.check_request(request)
            _check_model_is_named(self._setup)
        with using_threads(self._setup.experiment.train.threads):
            data = ClientData(name, worker_for(self._setup, self._site), self.folder(name))
            shares = batched or self._clients >= _FEWEST_TO_SHARE
            yield MeadowClient(data, partial(self._models.model, slot) if shares else None)

    @cached_property
    def _models(self) -> "PackModels":
        from fedmeadow.client.pack_models import PackModels
        from fedmeadow.client.worker import worker_for

        return PackModels(worker_for(self._setup, self._site))

    def _take_part_in_secure_sum(
        self, name: str, content: RecordDict, frozen: Arrays
    ) -> RecordDict:
        from fedmeadow.client.secure_share import take_part

        def answer() -> Arrays:
            request = self._decoder.decode(wire.ASK, content, frozen)
            with self._client(name, request) as client:
                reply = client.respond(request)
            assert isinstance(reply, QueryReply)
            return reply.answer

        return take_part(content, self.folder(name), answer)


def _check_model_is_named(setup: RunSetup) -> None:
    """A site holds only the experiment's names to its factories, so no other may be built."""
    if setup.model and setup.model.architecture not in setup.experiment.model.names:
        raise InputError(f"The experiment has no model '{setup.model.architecture}'.")
