"""A client's report on a column as 0.3 made it, with a floor that counted rows.

A simulation of that release did not store its encoding, so resuming one works it out again. No
real site sends this.
"""

import math

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.rows.cells import Values
from fedmeadow.common.data.rows.summary import LONGEST_NAME, ColumnSummary

_FEWEST_ROWS = 5


def as_0_3_reported(
    blank: ColumnSummary, values: Values, heading: str, rows: Array
) -> ColumnSummary:
    """Add the figures of these rows to a column's blank summary."""
    known = 0
    sums = None
    categories = {}
    if blank.holds in ("numbers", "yes-no"):
        numbers = values.numbers(heading)[rows]
        numbers = numbers[~np.isnan(numbers)]
        known = len(numbers)
        if known >= _FEWEST_ROWS:
            sums = (math.fsum(numbers), math.fsum(np.square(numbers)))
    elif blank.holds == "categories":
        names, places = values.cells(heading).categories
        counts = np.bincount(places[rows] + 1, minlength=1)[1:]
        known = int(counts.sum())
        for place in np.flatnonzero(counts >= _FEWEST_ROWS):
            categories[names[place][:LONGEST_NAME]] = int(counts[place])
    figures = {"known": known, "missing": len(rows) - known, "sums": sums, "categories": categories}
    return blank.model_copy(update=figures)
