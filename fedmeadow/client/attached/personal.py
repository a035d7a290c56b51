"""The release at an attached node: it makes its personal model, and hands it to the user."""

from collections.abc import Mapping
from dataclasses import replace
from typing import SupportsFloat

from flwr.app import RecordDict

from fedmeadow.client.attached.node import AttachedNode
from fedmeadow.client.attached.private import load_private
from fedmeadow.common.arrays import Arrays, nest, unnest, without
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import BACKBONE, to_arrays
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestDecoder, encode_reply
from fedmeadow.common.protocol.messages import ReleaseReply, ReleaseRequest
from fedmeadow.strategies.contract.views import Release
from fedmeadow.strategies.registry import parts_from_json

PERSONAL = "fedmeadow.personal"  # the personal model's ArrayRecord in the Context's state


def release(node: AttachedNode, content: RecordDict) -> RecordDict:
    """Make the personal model, and reply with what the user's `personal` function says of it."""
    request = RequestDecoder().decode(wire.RELEASE, content, {})
    assert isinstance(request, ReleaseRequest)
    module = node.load(nest(BACKBONE, unnest(BACKBONE, request.model)) | _own_head(node, request))
    node.context.state[PERSONAL] = wire.to_record(to_arrays(module.state_dict()))
    numbers = node.attachment.personal(module, node.context) if node.attachment.personal else None
    if not isinstance(numbers, Mapping | None):
        raise InputError("`personal` must return a dict of numbers, or nothing.")
    # A text among them, such as the path of the saved model, stays at the node.
    reported = (numbers or {}).items()
    metrics = {key: float(value) for key, value in reported if isinstance(value, SupportsFloat)}
    return encode_reply(ReleaseReply(metrics))


def _own_head(node: AttachedNode, request: ReleaseRequest) -> Arrays:
    local = node.local(request)
    released = without((BACKBONE,), request.model)
    local.model.adopt(released)
    trained = without((BACKBONE,), request.trained)
    given = Release(
        released, trained, request.pooled["counts"], has_global_head=True, balanced=True
    )
    private = load_private(node.context, request.state_version)
    for part in parts_from_json(request.parts):
        if part.personalises:
            part.personalise(replace(local, private=unnest(f"{part.name}/", private)), given)
    return local.model.arrays()
