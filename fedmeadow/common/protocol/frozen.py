"""A frozen backbone travels once, and so does a method's payload that never changes.

A request names them by a digest, and holds them in a record of its own, which the Grid leaves out.
A node that lacks that digest says so, and only then is it sent the request whole.
"""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedmeadow.common.arrays import Arrays, nest, unnest, without
from fedmeadow.common.protocol import wire

_PAYLOADS = "payloads/"


class FrozenArrays:
    """The server's record of the frozen arrays, and of their digest.

    Attributes:
        names: Those of the model's arrays that are frozen.
        kept_local: Returns those of a model's arrays that clients keep to themselves. The server's
            values of them stay as they began, and so count as frozen.
        payloads: The methods' constant arrays, as METHOD/NAME. Requests of every kind name them,
            so that a node keeps one set of arrays for the whole run.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = frozenset(names)
        self.kept_local: Callable[[Arrays], set[str]] = lambda _model: set()
        self.payloads: Arrays = {}
        self._arrays: Arrays = {}
        self._records: dict[str, ArrayRecord | ConfigRecord] = {}

    def split(self, model: Arrays) -> tuple[Arrays, dict[str, ArrayRecord | ConfigRecord]]:
        """Return the rest of `model`, and the records of its frozen arrays and their digest."""
        names = self.names if self.names <= model.keys() else frozenset()
        names |= self.kept_local(model)
        arrays = {name: model[name] for name in names} | nest(_PAYLOADS, self.payloads)
        if not arrays:
            return model, {}
        # A method's server half may change them. They then travel again, under another digest.
        if not _all_same(arrays, self._arrays):
            record = wire.to_record(dict(sorted(arrays.items())))
            digest = hashlib.sha256()
            for name, array in record.items():
                digest.update(name.encode() + array.data)
            named = ConfigRecord({"digest": digest.hexdigest()})
            self._records = {wire.FROZEN: record, wire.FROZEN_DIGEST: named}
        self._arrays = arrays
        return {k: array for k, array in model.items() if k not in names}, self._records


def model_and_payloads(frozen: Arrays) -> tuple[Arrays, Arrays]:
    """Return the frozen arrays that are the model's, and those that are the methods'."""
    return without((_PAYLOADS,), frozen), unnest(_PAYLOADS, frozen)


def digest_in(request: RecordDict) -> str:
    """Return the digest of a request's frozen arrays, or "" if it has none apart."""
    return str(request[wire.FROZEN_DIGEST]["digest"]) if wire.FROZEN_DIGEST in request else ""


def without_frozen(request: RecordDict) -> RecordDict:
    """Return the request without its frozen arrays, but with their digest."""
    if wire.FROZEN not in request:
        return request
    return RecordDict({key: record for key, record in request.items() if key != wire.FROZEN})


def _all_same(first: Arrays, second: Arrays) -> bool:
    return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or (first.dtype == second.dtype and np.array_equal(first, second))
