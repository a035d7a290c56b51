"""The site's end: one stream to the server, on which a ClientApp answers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from queue import SimpleQueue

import grpc
from flwr.app import Message
from flwr.common import Code, FitIns, FitRes, GetPropertiesRes, Parameters, Scalar, Status, serde
from flwr.proto.transport_pb2 import ClientMessage
from flwr.proto.transport_pb2_grpc import FlowerServiceStub

from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.text import printable
from fedmeadow.deployment.direct import envelope
from fedmeadow.server.grids.base import stamp

_OK = Status(Code.OK, "")
_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate")


class DisconnectedError(Exception):
    """The server is not there, or not ready for this site. Trying again may help."""


class RefusedError(InputError):
    """The server will not have this site in its run. Trying again cannot help."""


@dataclass(frozen=True)
class Connection:
    address: str
    name: str
    token: str = ""
    authority: bytes | None = None  # None: no TLS

    def attend(
        self, answer: Callable[[Message], Message] | None, admitted: Callable[[], None]
    ) -> None:
        """Until the server ends the run. Without `answer`, only until it has admitted the site."""
        greeting = {envelope.NAME: self.name, envelope.TOKEN: self.token}
        headers = (
            (envelope.NAME_HEADER, self.name.encode()),
            (envelope.TOKEN_HEADER, self.token.encode()),
        )
        outbox: SimpleQueue[ClientMessage | None] = SimpleQueue()
        with self._channel() as channel:
            try:
                for order in FlowerServiceStub(channel).Join(
                    iter(outbox.get, None), metadata=headers
                ):
                    if order.HasField("reconnect_ins"):
                        return
                    if answer and order.HasField("fit_ins"):
                        result = _fit(answer, serde.fit_ins_from_proto(order.fit_ins))
                        outbox.put(ClientMessage(fit_res=serde.fit_res_to_proto(result)))
                        continue
                    asked = serde.get_properties_ins_from_proto(order.get_properties_ins).config
                    if envelope.VERDICT in asked:
                        self._hear(str(asked[envelope.VERDICT]))
                        admitted()
                        if not answer:
                            return
                    outbox.put(_properties({**greeting, envelope.CHECK: answer is None}))
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    self._hear(str(error.details()))
                if _UNTRUSTED.search(details := str(error.details())):
                    raise InputError(
                        f"The certificate of {self.address} is not from this bundle's authority, "
                        "or not for that host name. Check the address and the bundle."
                    ) from None
                raise DisconnectedError(printable(details)) from None
            finally:
                outbox.put(None)
        raise DisconnectedError("the server closed the connection")

    def _hear(self, verdict: str) -> None:
        if verdict == envelope.TAKEN:  # perhaps this site's own, cut a moment ago
            raise DisconnectedError(verdict)
        if verdict != envelope.WELCOME:
            raise InputError(f"{self.address} refused {self.name}: {printable(verdict)}.")

    def _channel(self) -> grpc.Channel:
        if self.authority is None:
            return grpc.insecure_channel(self.address, envelope.CHANNEL_OPTIONS)
        trust = grpc.ssl_channel_credentials(self.authority)
        return grpc.secure_channel(self.address, trust, envelope.CHANNEL_OPTIONS)


def _properties(said: Mapping[str, Scalar]) -> ClientMessage:
    result = GetPropertiesRes(_OK, dict(said))
    return ClientMessage(get_properties_res=serde.get_properties_res_to_proto(result))


def _fit(answer: Callable[[Message], Message], ask: FitIns) -> FitRes:
    try:
        message = Message(
            envelope.unseal(ask.parameters.tensors), 0, str(ask.config[envelope.KIND])
        )
        stamp(message)
        if not (reply := answer(message)).has_error():
            return FitRes(_OK, Parameters(envelope.seal(reply.content), ""), 0, {})
        reason = str(reply.error.reason)
    except RefusedError:
        raise
    except Exception as error:
        reason = explain(error)
    return FitRes(_OK, Parameters([], ""), 0, {envelope.ERROR: reason})
