"""What a message holds, in Flower's records."""

import io
import threading
from collections.abc import Mapping

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedmeadow.common.arrays import Array, Arrays

# The names that Flower's own strategies and examples use.
ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
ROUND = "server-round"
EXAMPLES = "num-examples"
CLIPPING_NORM = "clipping_norm"  # for a clipping mod

# Ours. The keys of a request's config are the names of its fields.
VARIANT = "variant"
STATISTICS = "statistics"  # the arrays that methods send beside the model
SCORES = "scores"
SPLITS = ("test", "validation")  # that an evaluation scores
PARTIAL_SUM = "partial-sum"
SUMMED = "summed"  # beside a partial sum: whom it covers, and the size of one model
FROZEN = "frozen"
FROZEN_DIGEST = "frozen-digest"
LACKS_FROZEN = "lacks-frozen"  # a node's whole reply, if it does not know that digest
NOTES = "notes"  # beside a simulated pack: what its worker has to tell the user
SECURE = "secure"  # what is said in a step of a secure sum
MASKED = "masked"

# Message types beside "train" and "evaluate".
DESCRIBE = "query.describe"
ASK = "query.ask"
REFUSE = "query.refuse"
RELEASE = "query.release"
KEYS = "query.keys"  # the steps of a secure sum before and after its request
PING = "query.ping"
END = "query.end"
# What a site's log and a run's status call them.
TASKS = {
    DESCRIBE: "loading its data",
    "train": "training",
    "evaluate": "scoring",
    ASK: "a query",
    RELEASE: "the release",
    KEYS: "a step of a secure sum",
}

# An error code beside Flower's: a simulated client could not read or write its files.
STORAGE_FAILED = 100

# NumPy reads an array's header with `ast`, which threads cannot share on early releases of
# Python 3.11 (CPython's gh-106905).
_READING_HEADERS = threading.Lock()


def to_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    """Return named arrays as a Flower record."""
    return ArrayRecord({name: FlowerArray(np.asarray(array)) for name, array in arrays.items()})


def from_record(record: ArrayRecord | None) -> Arrays:
    """Return copies of a record's arrays, or none for a missing record."""
    with _READING_HEADERS:
        return {} if record is None else {name: array.numpy() for name, array in record.items()}


def view_record(record: ArrayRecord | None) -> Arrays:
    """Return a record's arrays as read-only views, without a copy."""
    with _READING_HEADERS:
        return {} if record is None else {name: _view(array) for name, array in record.items()}


def _view(array: FlowerArray) -> Array:
    header = io.BytesIO(array.data)
    if np.lib.format.read_magic(header) != (1, 0):
        return array.numpy()
    shape, by_column, dtype = np.lib.format.read_array_header_1_0(header)
    flat = np.frombuffer(array.data, dtype, offset=header.tell())
    return flat.reshape(shape, order="F" if by_column else "C")


def step_content(said: str) -> RecordDict:
    """Return the records that carry what is said in a step of a secure sum."""
    return RecordDict({SECURE: ConfigRecord({SECURE: said})})


def step_in(content: RecordDict) -> str:
    """Return what `step_content` put into these records."""
    return str(content.config_records[SECURE][SECURE])


def array_bytes(content: RecordDict, apart_from: str = "") -> int:
    """Return the size of the arrays in all records, or in all but one."""
    records = (record for key, record in content.array_records.items() if key != apart_from)
    return sum(len(array.data) for record in records for array in record.values())


def reply_size(content: RecordDict) -> int:
    """Return the size of a reply's update, as its client would have sent it alone."""
    size = content[SUMMED].get("bytes") if SUMMED in content else None
    return size if isinstance(size, int) else array_bytes(content, apart_from=SCORES)


def expected_reply_bytes(request: RecordDict) -> int:
    """Return the size of a request's reply. If it does not say, that is its own size."""
    hint = _setting(request, "reply-bytes")
    return hint if isinstance(hint, int) else array_bytes(request)


def may_sum_on_node(request: RecordDict) -> bool:
    """Return whether a request lets a node add up its clients' deltas."""
    return bool(_setting(request, "sum-on-node"))


def _setting(request: RecordDict, key: str) -> object:
    return request[CONFIG].get(key) if CONFIG in request else None
