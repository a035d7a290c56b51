"""A Message's records in the `Parameters` of Flower's `fit` call."""

from flwr.app import Array, ArrayRecord, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict

KIND = "kind"
ERROR = "error"
# What a site says of itself, and what the server answers.
NAME = "name"
TOKEN = "token"
CHECK = "check"
VERDICT = "verdict"
EXPIRES = "expires"  # the server's certificate, since gRPC does not show it to a client
NAME_HEADER = "site-name-bin"
TOKEN_HEADER = "site-token-bin"
WELCOME = "welcome"
TAKEN = "a site of that name is connected already"

LARGEST_MESSAGE = 2**31 - 1
# Both ends ping, so that each notices a cut link within half a minute.
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", LARGEST_MESSAGE),
    ("grpc.max_receive_message_length", LARGEST_MESSAGE),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.so_reuseport", 0),
]


def seal(content: RecordDict) -> list[bytes]:
    """Return the records as byte strings: first all but the arrays' data, and then each array's.

    That spares protobuf two copies of the arrays.
    """
    hollow = RecordDict(dict(content))
    chunks = []
    for key, record in sorted(content.array_records.items()):
        hollow[key] = ArrayRecord(
            {name: Array(a.dtype, a.shape, a.stype, b"") for name, a in record.items()}
        )
        chunks += [array.data for array in record.values()]
    return [recorddict_to_proto(hollow).SerializeToString(), *chunks]


def unseal(tensors: list[bytes]) -> RecordDict:
    """Return the records that `seal` took apart."""
    head, *chunks = tensors
    content = recorddict_from_proto(ProtoRecordDict.FromString(head))
    arrays = [a for _, record in sorted(content.array_records.items()) for a in record.values()]
    for array, chunk in zip(arrays, chunks, strict=True):
        array.data = chunk
    return content
