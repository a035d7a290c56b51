"""A frozen backbone travels once.

A request names it by a digest, and holds it in a record of its own, which the Grid leaves out. A
node that lacks that digest says so, and only then is it sent the request whole.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.protocol import wire


class FrozenArrays:
    """The server's record of the frozen arrays, which `names` lists, and of their digest."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = frozenset(names)
        self._arrays: Arrays = {}
        self._records: dict[str, ArrayRecord | ConfigRecord] = {}

    @property
    def size(self) -> int:
        """The bytes of the arrays that were split off last."""
        return sum(array.nbytes for array in self._arrays.values())

    def split(self, model: Arrays) -> tuple[Arrays, dict[str, ArrayRecord | ConfigRecord]]:
        """Return the rest of `model`, and the records of its frozen arrays and their digest."""
        if not (self.names and self.names <= model.keys()):
            return model, {}
        # A method's server half may change them. They then travel again, under another digest.
        if not (self._arrays and all(_same(a, model[name]) for name, a in self._arrays.items())):
            record = wire.to_record({name: model[name] for name in sorted(self.names)})
            digest = hashlib.sha256()
            for name, array in record.items():
                digest.update(name.encode() + array.data)
            named = ConfigRecord({"digest": digest.hexdigest()})
            self._records = {wire.FROZEN: record, wire.FROZEN_DIGEST: named}
        self._arrays = {name: model[name] for name in self.names}
        return {k: array for k, array in model.items() if k not in self.names}, self._records


def digest_in(request: RecordDict) -> str:
    """Return the digest of a request's frozen arrays, or "" if it has none apart."""
    return str(request[wire.FROZEN_DIGEST]["digest"]) if wire.FROZEN_DIGEST in request else ""


def without_frozen(request: RecordDict) -> RecordDict:
    """Return the request without its frozen arrays, but with their digest."""
    if wire.FROZEN not in request:
        return request
    return RecordDict({key: record for key, record in request.items() if key != wire.FROZEN})


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or (first.dtype == second.dtype and np.array_equal(first, second))
