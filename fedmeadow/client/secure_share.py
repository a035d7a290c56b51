"""A client's side of Flower's SecAgg+. Flower's legacy records for it appear only here."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from flwr.app import Context, Message, MessageType, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.privacy.secure_encoding import to_digits
from fedmeadow.common.protocol import wire
from fedmeadow.common.storage import Format

_FORMAT = Format("secure sum state", 2)


def take_part(request: RecordDict, folder: Path, answer: Callable[[], Arrays]) -> RecordDict:
    """One of the four steps. The keys wait on disk, since each step may be a new process."""
    node, file = int(str(request[wire.SECURE]["node"])), folder / "secure-sum.safetensors"
    stage, state = request[RECORD_KEY_CONFIGS][Key.STAGE], RecordDict()
    if stage != Stage.SETUP:
        saved = _FORMAT.read(file)[0]["state"].tobytes()
        state = recorddict_from_proto(ProtoRecordDict.FromString(saved))

    def digits(message: Message, _context: Context) -> Message:
        values = to_digits(answer())
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([values]), 1, {})
        return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)

    metadata = Metadata(1, "secure", 1, node, "", "", time.time(), 86400, MessageType.TRAIN)
    # A copy: the mod edits it, and the clients of one pack may share it.
    own = RecordDict({RECORD_KEY_CONFIGS: request.config_records[RECORD_KEY_CONFIGS]})
    message = make_message(metadata, recorddict_from_proto(recorddict_to_proto(own)))
    context = Context(1, node, {}, state, {})
    reply = secaggplus_mod(message, context, digits)
    if stage == Stage.UNMASK:
        file.unlink()
    else:
        kept = recorddict_to_proto(context.state).SerializeToString()
        _FORMAT.write(file, {"state": np.frombuffer(kept, np.uint8)}, {}, private=True)
    return reply.content
