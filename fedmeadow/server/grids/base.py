"""What our Grids share. Flower's internals for addressing a message appear only here."""

from collections.abc import Iterable
from uuid import uuid4

from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedmeadow.strategies.channel.clients import send


def new_run() -> Run:
    """Return a run, and give this process the identity that Flower needs to make a Message."""
    TaskIdentity.run_id = 1
    TaskIdentity.task_id = 1
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    return Run.create_empty(TaskIdentity.run_id)


def stamp(message: Message) -> str:
    """Give the message a new id, as Flower's runtime would, and return that id."""
    message_id = uuid4().hex
    message.metadata.__dict__["_message_id"] = message_id
    return message_id


class BaseGrid(Grid):
    """A Grid for which a subclass only lists the nodes, pushes messages and pulls replies."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(send(self, messages, timeout))
