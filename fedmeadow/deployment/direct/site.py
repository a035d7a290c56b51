"""The site's end: one stream to the server, on which a ClientApp answers."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from queue import SimpleQueue

import grpc
from flwr.app import Message
from flwr.common import Code, FitIns, FitRes, GetPropertiesRes, Parameters, Scalar, Status, serde
from flwr.proto.transport_pb2 import ClientMessage
from flwr.proto.transport_pb2_grpc import FlowerServiceStub

from fedmeadow.client.failures import told_to_server
from fedmeadow.common.errors import InputError
from fedmeadow.common.text import printable
from fedmeadow.deployment.certificates import describe_expiry, expiry_warnings, untrusted
from fedmeadow.deployment.connection import (
    PROBE_BYTES,
    Answer,
    DisconnectedError,
    RefusedError,
    Say,
    TakenError,
    describe_speed,
    exempt_loopback,
    proxy_hint,
)
from fedmeadow.deployment.direct import envelope
from fedmeadow.server.grids.base import stamp

GREETING_SECONDS = 30
_OK = Status(Code.OK, "")
_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate")
_PROXY_REFUSES = re.compile(r"HTTP proxy returned response code 4\d\d")
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


@dataclass(frozen=True)
class Connection:
    """The `Link` of a site that connects to `fedmeadow serve`."""

    address: str
    name: str
    token: str = ""
    authority: bytes | None = None  # None: no TLS
    lingers: float = 45

    def attend(self, answer: Answer, admitted: Callable[[], None], warn: Say) -> None:
        def welcomed(expires: datetime | None) -> None:
            for warning in expiry_warnings(expires):
                warn(warning)
            admitted()

        self._converse(answer, welcomed)

    def check(self) -> list[str]:
        ends: list[datetime | None] = []
        seconds = []
        for padding in (0, 0, PROBE_BYTES):  # the first also starts gRPC
            start = time.monotonic()
            self._converse(None, ends.append, padding)
            seconds.append(time.monotonic() - start)
        found = [f"{self.address} admits {self.name}."]
        if ends[0]:
            found += expiry_warnings(ends[0]) or [describe_expiry(ends[0])]
        return [*found, describe_speed(seconds[2] - seconds[1])]

    def _converse(
        self, answer: Answer | None, welcomed: Callable[[datetime | None], None], padding: int = 0
    ) -> None:
        """Answer until the server ends the run. Without `answer`, leave once it has admitted us."""
        greeting: dict[str, Scalar] = {envelope.NAME: self.name, envelope.TOKEN: self.token}
        greeting |= {envelope.CHECK: answer is None, "padding": os.urandom(padding)}
        headers = (
            (envelope.NAME_HEADER, self.name.encode()),
            (envelope.TOKEN_HEADER, self.token.encode()),
        )
        outbox: SimpleQueue[ClientMessage | None] = SimpleQueue()
        with self._channel() as channel:
            orders = FlowerServiceStub(channel).Join(iter(outbox.get, None), metadata=headers)
            # A server that is shutting down can accept a call and never serve it.
            patience = threading.Timer(GREETING_SECONDS, orders.cancel)
            patience.start()
            try:
                for order in orders:
                    patience.cancel()
                    if order.HasField("reconnect_ins"):
                        return
                    if answer and order.HasField("fit_ins"):
                        result = _fit(answer, serde.fit_ins_from_proto(order.fit_ins))
                        outbox.put(ClientMessage(fit_res=serde.fit_res_to_proto(result)))
                        continue
                    asked = serde.get_properties_ins_from_proto(order.get_properties_ins).config
                    if envelope.VERDICT in asked:
                        self._hear(str(asked[envelope.VERDICT]))
                        end = asked.get(envelope.EXPIRES)
                        welcomed(datetime.fromtimestamp(float(end), UTC) if end else None)
                        if not answer:
                            return
                    outbox.put(_properties(greeting))
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    self._hear(str(error.details()))
                raise self._explain(printable(str(error.details()))) from None
            finally:
                patience.cancel()
                outbox.put(None)
        raise DisconnectedError("the server closed the connection")

    def _hear(self, verdict: str) -> None:
        """Raise unless the server's verdict is a welcome."""
        if verdict == envelope.TAKEN:
            raise TakenError(verdict)
        if verdict != envelope.WELCOME:
            raise InputError(f"{self.address} refused {self.name}: {printable(verdict)}.")

    def _explain(self, details: str) -> Exception:
        hint = proxy_hint(*_PROXY_VARIABLES)
        if _UNTRUSTED.search(details):
            return untrusted(self.address, details)
        refusal = _PROXY_REFUSES.search(details)
        if refusal:
            return InputError(
                f"The proxy refuses to connect to {self.address}: {refusal[0]}.{hint}"
            )
        if not hint and proxy_hint(*map(str.upper, _PROXY_VARIABLES)):
            hint = " No proxy was used, since gRPC reads https_proxy only in lower case."
        return DisconnectedError(details + hint)

    def _channel(self) -> grpc.Channel:
        exempt_loopback()
        if self.authority is None:
            return grpc.insecure_channel(self.address, envelope.CHANNEL_OPTIONS)
        trust = grpc.ssl_channel_credentials(self.authority)
        return grpc.secure_channel(self.address, trust, envelope.CHANNEL_OPTIONS)


def _properties(said: Mapping[str, Scalar]) -> ClientMessage:
    result = GetPropertiesRes(_OK, dict(said))
    return ClientMessage(get_properties_res=serde.get_properties_res_to_proto(result))


def _fit(answer: Answer, ask: FitIns) -> FitRes:
    try:
        content = envelope.unseal(ask.parameters.tensors)
        message = Message(content, 0, str(ask.config[envelope.KIND]))
        stamp(message)
        reply = answer(message)
        if not reply.has_error():
            return FitRes(_OK, Parameters(envelope.seal(reply.content), ""), 0, {})
        reason = str(reply.error.reason)
    except RefusedError:
        raise
    except Exception as error:
        reason = told_to_server(error)
    return FitRes(_OK, Parameters([], ""), 0, {envelope.ERROR: reason})
