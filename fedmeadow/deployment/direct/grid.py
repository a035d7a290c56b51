"""The server's end: a Grid whose nodes are the sites that hold a stream open to it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import grpc
from flwr.app import Error, Message
from flwr.common import FitIns, GetPropertiesIns, Parameters, ReconnectIns
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.transport_pb2_grpc import add_FlowerServiceServicer_to_server
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.superlink.fleet.grpc_bidi.flower_service_servicer import FlowerServiceServicer
from flwr.server.superlink.fleet.grpc_bidi.grpc_bridge import GrpcBridgeClosed
from flwr.server.superlink.fleet.grpc_bidi.grpc_client_proxy import GrpcClientProxy
from google.protobuf.message import DecodeError

from fedmeadow.common.errors import InputError
from fedmeadow.common.text import printable
from fedmeadow.deployment.credentials import ServerCredentials
from fedmeadow.deployment.direct import envelope
from fedmeadow.server.grids.base import BaseGrid, new_run, stamp

MOST_SITES = 1000
_GREETING_SECONDS = 20
_UNKNOWN = "the site is unknown or revoked, or its token is wrong"


@dataclass(frozen=True)
class _Link:
    """One connected site. Its calls run in order, on a thread of its own."""

    name: str
    token: str
    proxy: GrpcClientProxy
    calls: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))


class DirectGrid(BaseGrid):
    """The Grid of the connected sites. Without `credentials`, anyone may join under any name."""

    def __init__(self, credentials: ServerCredentials | None, note: Callable[[str], None]) -> None:
        super().__init__(new_run())
        self._credentials = credentials
        self._note = note
        self._links: dict[int, _Link] = {}
        self._ids = count(100)
        self._lock = threading.Lock()
        self._calls: dict[str, Future[Message]] = {}

    def get_nodes(self) -> Iterable[NodeInfo]:
        with self._lock:
            links = dict(self._links)
        for link in links.values():
            if self._credentials and not self._credentials.admits(link.name, link.token):
                self.drop(link.proxy)  # revoked while it was connected
        vouched = self._credentials is not None
        return [
            NodeInfo(node_id=node, name=link.name if vouched else None)
            for node, link in links.items()
            if node in self._links
        ]

    def get_node_ids(self) -> Iterable[int]:
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            key = stamp(message)
            ids.append(key)
            with self._lock:
                link = self._links.get(message.metadata.dst_node_id)
                if link:
                    self._calls[key] = link.calls.submit(_call, link.proxy, message)
                else:
                    self._calls[key] = Future()
                    self._calls[key].set_result(_lost(message))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        done = [key for key in message_ids if key in self._calls and self._calls[key].done()]
        return [self._calls.pop(key).result() for key in done]

    def admit(self, proxy: GrpcClientProxy) -> None:
        """Ask a new peer who it is, tell it the verdict, and keep it as a node if it is welcome.

        Nothing but the verdict goes to a peer before its token is checked.
        """
        with suppress(GrpcBridgeClosed):
            said = proxy.get_properties(GetPropertiesIns({}), _GREETING_SECONDS, None).properties
            link = _Link(str(said.get(envelope.NAME)), str(said.get(envelope.TOKEN)), proxy)
            with self._lock:
                verdict = self._judge(link, checking=bool(said.get(envelope.CHECK)))
                end = self._credentials.expires.timestamp() if self._credentials else 0.0
                told = GetPropertiesIns({envelope.VERDICT: verdict, envelope.EXPIRES: end})
                telling = link.calls.submit(proxy.get_properties, told, _GREETING_SECONDS, None)
                if verdict == envelope.WELCOME and not said.get(envelope.CHECK):
                    self._links[next(self._ids)] = link
                    return
            if verdict != envelope.WELCOME:
                self._note(f"Refused a connection as '{printable(link.name)[:64]}': {verdict}.")
            telling.result()
        self.drop(proxy)

    def drop(self, proxy: GrpcClientProxy) -> None:
        """Close a peer's stream, and forget its node."""
        with self._lock:
            self._links = {n: link for n, link in self._links.items() if link.proxy is not proxy}
        proxy.bridge.close()

    def dismiss(self) -> None:
        """Tell the sites that the run is over."""
        with self._lock:
            links = list(self._links.values())
        ending = ReconnectIns(None)
        wait([link.calls.submit(link.proxy.reconnect, ending, 5, None) for link in links], 5)

    def _judge(self, link: _Link, checking: bool) -> str:
        if self._credentials and not self._credentials.admits(link.name, link.token):
            return _UNKNOWN
        taken = any(other.name == link.name for other in self._links.values())
        return envelope.TAKEN if taken and not checking else envelope.WELCOME


class _Gate(grpc.ServerInterceptor):  # type: ignore[misc]
    """The gate refuses a stranger's stream unread, since Flower buffers whatever one brings."""

    def __init__(self, credentials: ServerCredentials, note: Callable[[str], None]) -> None:
        self._credentials = credentials
        self._note = note

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        said = dict(details.invocation_metadata)
        name = said.get(envelope.NAME_HEADER, b"").decode(errors="replace")
        if self._credentials.admits(name, said.get(envelope.TOKEN_HEADER, b"").decode("latin-1")):
            return continuation(details)
        self._note(f"Refused a connection as '{printable(name)[:64]}': {_UNKNOWN}.")
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, _UNKNOWN)
        )


class _Door(SimpleClientManager):
    """Flower's client manager, which hands each new stream to the Grid."""

    def __init__(self, grid: DirectGrid) -> None:
        super().__init__()
        self._grid = grid

    def register(self, client: ClientProxy) -> bool:
        threading.Thread(target=self._grid.admit, args=(client,), daemon=True).start()
        return True

    def unregister(self, client: ClientProxy) -> None:
        assert isinstance(client, GrpcClientProxy)
        self._grid.drop(client)


@contextmanager
def listening(
    address: str, credentials: ServerCredentials | None, note: Callable[[str], None]
) -> Iterator[DirectGrid]:
    """Yield the Grid of a gRPC server at `address`, which has TLS if there are `credentials`."""
    grid = DirectGrid(credentials, note)
    server = grpc.server(
        ThreadPoolExecutor(MOST_SITES),
        maximum_concurrent_rpcs=MOST_SITES,
        options=envelope.CHANNEL_OPTIONS,
        interceptors=[_Gate(credentials, note)] if credentials else [],
    )
    add_FlowerServiceServicer_to_server(FlowerServiceServicer(_Door(grid)), server)
    try:
        if credentials:
            pair = (credentials.private_key, credentials.certificate)
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"Cannot listen on {address}. Is it HOST:PORT, and free?") from None
    server.start()
    security = "with TLS" if credentials else "WITHOUT encryption or authentication"
    note(f"Listening on {address.rpartition(':')[0]}:{port}, {security}.")
    try:
        yield grid
    finally:
        server.stop(grace=0.5).wait()


def _call(proxy: GrpcClientProxy, message: Message) -> Message:
    parameters = Parameters(envelope.seal(message.content), "")
    ask = FitIns(parameters, {envelope.KIND: message.metadata.message_type})
    try:
        result = proxy.fit(ask, message.metadata.ttl, None)
        if envelope.ERROR not in result.metrics:
            return Message(envelope.unseal(result.parameters.tensors), reply_to=message)
        reason = str(result.metrics[envelope.ERROR])
    except GrpcBridgeClosed:
        return _lost(message)
    except (DecodeError, KeyError, TypeError, ValueError):
        reason = "its reply is malformed"
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _lost(message: Message) -> Message:
    return Message(Error(ErrorCode.NODE_UNAVAILABLE, "its connection was lost"), reply_to=message)
