"""Fetches a message from a SuperLink or SuperNode, whose objects may still be on their way."""

from collections.abc import Callable

from flwr.app import Message
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectUnavailableError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.runtime import RuntimeHttpClient

# Flower waits from 1 s up to 10 s between tries, which is most of a short round.
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 0.3


def pull_message(
    runtime: RuntimeHttpClient, tree: ObjectTree, node: int, run: int, hopeless: Callable[[], bool]
) -> Message:
    """Return the message of an announced tree. The other side keeps it until it is released.

    Raises:
        ObjectPullError: An object is gone, or is still missing when that is `hopeless`.
    """
    pull = make_pull_object_fn_protobuf(runtime.PullObject, Node(node_id=node), run)

    def pull_while_hopeful(key: str) -> bytes:
        last_try = hopeless()  # before the try, or the object could arrive between the two
        try:
            return pull(key)
        except ObjectUnavailableError:
            if last_try:
                raise ObjectPullError(key, "it never arrived") from None
            raise

    message = pull_and_inflate_object_from_tree(
        tree,
        pull_while_hopeful,
        lambda _key: None,
        return_type=Message,
        max_concurrent_pulls=1,  # each would poll on its own
        max_time=None,
        max_tries_per_object=None,
        initial_backoff=_SHORTEST_PAUSE,
        backoff_cap=_LONGEST_PAUSE,
    )
    message.metadata.__dict__["_message_id"] = tree.object_id
    return message


def release_message(runtime: RuntimeHttpClient, tree: ObjectTree, node: int, run: int) -> None:
    """Tell the other side that it may delete a message."""
    request = ConfirmMessageReceivedRequest(
        node=Node(node_id=node), run_id=run, message_object_id=tree.object_id
    )
    runtime.ConfirmMessageReceived(request)
