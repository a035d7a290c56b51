"""A Grid that calls a ClientApp in this process."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedmeadow.common.errors import explain
from fedmeadow.server.grids.base import BaseGrid, new_run, stamp

_FIRST_NODE = 100  # the lowest ids are Flower's own


class InlineGrid(BaseGrid):
    """A Grid whose nodes are calls of one ClientApp, each with a context of its own."""

    def __init__(
        self, client_app: ClientApp, nodes: int = 1, run_config: dict[str, Any] | None = None
    ) -> None:
        super().__init__(new_run())
        self._app = client_app
        self._contexts: dict[int, Context] = {}
        for number in range(nodes):
            node = _FIRST_NODE + number
            config: dict[str, Any] = {"partition-id": number, "num-partitions": nodes}
            context = Context(self.run.run_id, node, config, RecordDict(), run_config or {})
            self._contexts[node] = context
        self._waiting: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        # Copies, as on a wire: strategies share one record among many messages.
        copies = {stamp(copy): copy for copy in map(deepcopy, messages)}
        self._waiting |= copies
        return list(copies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Yield the replies. The work happens here, so only one exists at a time."""
        for message_id in message_ids:
            message = self._waiting.pop(message_id, None)
            if message:
                yield self._call(message)

    def _call(self, message: Message) -> Message:
        try:
            return self._app(message, self._contexts[message.metadata.dst_node_id])
        except Exception as error:
            code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
            return Message(Error(code, explain(error)), reply_to=message)
