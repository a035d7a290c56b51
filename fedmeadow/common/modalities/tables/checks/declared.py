"""Whether a site's values fit the ranges and the categories of `data.columns`."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.columns import Declared
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import DeclarationError
from fedmeadow.common.modalities.tables.spec import FURTHEST

_STRAYS = 0.05  # of a column's cells may lie outside what was declared


def unlike_declared(
    rows: Array, groups: Array, columns: Sequence[Declared], strict: bool, place: str
) -> Iterator[str]:
    """Hold one site's encoded `rows` against `data.columns`, and yield each misfit.

    None gives a figure, since the run is private. If `strict`, what the model would misread is
    refused, with `place` before the message.
    """
    for column, cells in zip(columns, rows.T, strict=True):
        known = cells[~np.isnan(cells)]
        patients = groups[~np.isnan(cells)]
        low, high = np.array(column.range or (0, len(column.categories)), np.float32)
        outside = (known < low) | (known > high)
        if outside.sum() <= _STRAYS * len(known):
            continue
        if column.range:
            what = "outside its range"
            cure = (
                "Check its unit, which data.mapping can convert. Or widen the range, or list a "
                "code for unknown in data.missing."
            )
            clipped = np.abs(known - (low + high) / 2) > FURTHEST * (high - low) / 4
            misread = outside if outside.mean() > 0.5 else clipped
        else:
            what = "none of its categories"
            cure = (
                "Give them their declared names in data.mapping, declare them, "
                "or list them in data.missing."
            )
            misread = outside
        # A refusal is the server's to see, so a few patients are no ground for it.
        is_wrong = misread.mean() > _STRAYS and len(np.unique(patients[misread])) >= FLOOR
        fault = f"Many values of the column '{column.name}' are {what} in data.columns."
        if strict and is_wrong and not column.differs:
            raise DeclarationError(
                f"{place}{fault} {cure} If they really differ, set differs = true in its entry."
            )
        yield fault
