"""An example's label as one number: its class, or a bit for each of its findings."""

from collections.abc import Sequence

import numpy as np

from fedmeadow.common.arrays import Array


def packed(labels: Array) -> list[int]:
    if labels.ndim == 1:
        return list(labels.tolist())
    rows = np.packbits(labels, axis=1, bitorder="little")
    return [int.from_bytes(row.tobytes(), "little") for row in rows]


def unpacked(labels: Sequence[int], several: bool, places: Sequence[int], classes: int) -> Array:
    """In another numbering of `classes`, in which each class has its place. Some may share one."""
    if not several:
        return np.array(places)[list(labels)]
    size = (len(places) + 7) // 8
    content = np.frombuffer(b"".join(one.to_bytes(size, "little") for one in labels), np.uint8)
    own = np.unpackbits(content.reshape(-1, size), axis=1, bitorder="little")
    marks = np.zeros((len(labels), classes), np.uint8)
    for column, place in enumerate(places):
        marks[:, place] |= own[:, column]
    return marks
