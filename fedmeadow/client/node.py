"""Serves the clients that one message names: a site's one, or a pack of simulated ones."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import RecordDict

from fedmeadow.client.settings import SiteSettings
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestDecoder, encode_reply
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.common.protocol.messages import QueryReply, Reply, Request, TrainReply, TrainRequest
from fedmeadow.common.site_names import folder_name

if TYPE_CHECKING:
    from fedmeadow.client.node_sum import NodeSum

_FEWEST_TO_SUM = 3  # a sum is twice the size of a model


class Node:
    """PyTorch is imported only by a request that needs it; most steps of a secure sum do not."""

    def __init__(self, setup: RunSetup, site: SiteSettings | None, clients: int) -> None:
        self._setup, self._site, self._sums = setup, site, clients >= _FEWEST_TO_SUM
        self._decoder = RequestDecoder()
        self._sum: NodeSum | None = None

    def respond(self, name: str, kind: str, content: RecordDict, frozen: Arrays) -> RecordDict:
        if self._site and name != self._site.name:
            raise InputError(f"This message is for {name}, and this site is {self._site.name}.")
        if wire.SECURE in content:
            return self._take_part_in_secure_sum(name, content, frozen)
        request = self._decoder.decode(kind, content, frozen)
        reply = self._compute(name, request)
        if not (isinstance(request, TrainRequest) and request.sum_on_node and self._sums):
            return encode_reply(reply)

        from fedmeadow.client.node_sum import NodeSum

        assert isinstance(reply, TrainReply)
        own = reply.contribution
        self._sum = self._sum or NodeSum(own.delta, content.array_records[wire.ARRAYS])
        summed = replace(own, delta=replace(own.delta, trained={}))
        return self._sum.add(own, encode_reply(replace(reply, contribution=summed)))

    def close(self) -> None:
        """Completes the replies whose deltas were added up."""
        if self._sum:
            self._sum.attach()

    def folder(self, name: str) -> Path:
        if self._site:
            return self._site.state_folder / self._setup.run
        return Path(self._setup.state_folder) / folder_name(name)

    def _compute(self, name: str, request: Request) -> Reply:
        from fedmeadow.client.numpy_client import MeadowClient
        from fedmeadow.client.worker import ClientData, worker_for
        from fedmeadow.common.device import using_threads

        if self._site:
            self._site.terms.check_request(request)
        with using_threads(self._setup.experiment.train.threads):
            worker = worker_for(self._setup, self._site)
            return MeadowClient(ClientData(name, worker, self.folder(name))).respond(request)

    def _take_part_in_secure_sum(
        self, name: str, content: RecordDict, frozen: Arrays
    ) -> RecordDict:
        from fedmeadow.client.secure_share import take_part

        def answer() -> Arrays:
            reply = self._compute(name, self._decoder.decode(wire.ASK, content, frozen))
            assert isinstance(reply, QueryReply)
            return reply.answer

        return take_part(content, self.folder(name), answer)
