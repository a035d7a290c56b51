"""The ClientApp of Ray's workers, and how arrays reach it and return through shared memory."""

from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp

from fedmeadow.client.app import app
from fedmeadow.common.protocol import wire


class WorkerApp(ClientApp):
    """FedMeadow's ClientApp. Flower pickles it for every message, so it holds nothing itself."""

    def __call__(self, message: Message, context: Context) -> Message:
        return share_arrays(app(message, context))

    def __reduce__(self) -> tuple[type["WorkerApp"], tuple[()]]:
        return WorkerApp, ()


def share_arrays(message: Message) -> Message:
    """Put a message's arrays into the form that Ray copies only once, and return the message."""
    if message.has_content():
        for key, record in wire.records_of(message.content, ArrayRecord).items():
            message.content[key] = wire.out_of_band(record)
    return message
