"""What a message holds, in Flower's records."""

import io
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

# Ours.
EXTRAS = "extras"  # arrays that a method sends beside the model, named METHOD/NAME
DETAILS = "details"  # the results that are text, which a MetricRecord cannot hold
PARTS = "parts"  # the methods at work and their options, as JSON
STATE_VERSION = "state-version"  # the client's last round that the server accepted
MODEL = "model"  # the label of the architecture and width meant, if not the experiment's first
SCORE_FIRST = "score-first"  # on a training message: also evaluate the model as it arrived
FOLD = "fold"  # on a training message: a node may add up its clients' models
FOLDED = "folded"  # the record in place of a model that was added up, with its size
PARTIAL_SUM = "partial-sum"
SECURE = "secure"  # the record that marks a step of a secure sum
QUESTION = "question"
REPLY_BYTES = "reply-bytes"  # the size of the arrays in the reply, for packing and checking
# An evaluation reports SPLIT-confusion and SPLIT-by-domain, as JSON.
SPLITS = ("test", "validation")
CONFUSION = "confusion"
BY_DOMAIN = "by-domain"

# Among the extras of a release.
TRAINED = "trained/"  # the arrays that the finishes replaced
POOLED_COUNTS = "pooled-counts"

# Message types beside "train" and "evaluate".
DESCRIBE = "query.describe"
ASK = "query.ask"
REFUSE = "query.refuse"
RELEASE = "query.release"

# An error code beside Flower's: a simulated client could not read or write its files.
STORAGE_FAILED = 100


def to_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: FlowerArray(np.asarray(array)) for name, array in arrays.items()})


def from_record(record: ArrayRecord | None) -> Arrays:
    return {} if record is None else {name: array.numpy() for name, array in record.items()}


def view_record(record: ArrayRecord | None) -> Arrays:
    """As `from_record`, but read-only and without a copy."""
    return {} if record is None else {name: _view(array) for name, array in record.items()}


def _view(array: FlowerArray) -> Array:
    header = io.BytesIO(array.data)
    if np.lib.format.read_magic(header) != (1, 0):
        return array.numpy()
    shape, by_column, dtype = np.lib.format.read_array_header_1_0(header)
    flat = np.frombuffer(array.data, dtype, offset=header.tell())
    return flat.reshape(shape, order="F" if by_column else "C")


def array_bytes(content: RecordDict) -> int:
    records = content.array_records.values()
    return sum(len(array.data) for record in records for array in record.values())


def reply_size(content: RecordDict) -> int:
    """As the client would have sent it alone."""
    folded = content.config_records.get(FOLDED, ConfigRecord()).get("bytes")
    return folded if isinstance(folded, int) else array_bytes(content)


def may_fold(request: RecordDict) -> bool:
    return bool(request.config_records.get(CONFIG, ConfigRecord()).get(FOLD))
