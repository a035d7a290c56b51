"""A table's columns as release 0.3 typed and summarised them.

A simulation of that release did not store its encoding, so resuming one works it out again.
"""

import math

import numpy as np
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells.as_0_3 import numbers_as_0_3
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.tables.column_types import (
    POSTCODES,
    are_dates,
    are_mostly,
    never_repeat,
    type_of_words,
)
from fedmeadow.common.modalities.tables.spec import LONGEST_NAME, ColumnSummary
from fedmeadow.common.names.column_kinds import Holds
from fedmeadow.common.names.column_roles import looks_like_id
from fedmeadow.common.names.spelling import category_key

_FEWEST_ROWS = 5


def type_as_0_3(values: Values, heading: str) -> Holds:
    """Say what a column holds."""
    cells = values.cells(heading)
    if not cells.known.any():
        return "nothing"
    if values.stated(heading).type == "category":
        return type_of_words(cells, is_stated=True)
    if cells.is_yes_no and not cells.matches("checked").any():
        return "yes-no"
    if cells.is_identifier():
        return "identifiers"
    if are_mostly(numbers_as_0_3(cells), cells) and not _are_codes(cells):
        return "identifiers" if _count_rows(cells, values.numbers(heading)) else "numbers"
    return "dates" if are_dates(cells) else type_of_words(cells)


def summary_as_0_3(
    values: Values, heading: str, blank: ColumnSummary, rows: Array
) -> ColumnSummary:
    """Return a summary whose floor counts rows, and not patients. No real site sends one."""
    known = 0
    sums = None
    categories = {}
    if blank.holds in ("numbers", "yes-no"):
        numbers = values.read(heading)[rows]
        numbers = numbers[~np.isnan(numbers)]
        known = len(numbers)
        if known >= _FEWEST_ROWS:
            sums = (math.fsum(numbers), math.fsum(np.square(numbers)))
    elif blank.holds == "categories":
        counts = _count_categories(values.cells(heading), rows)
        known = sum(counts.values())
        categories = {name[:LONGEST_NAME]: n for name, n in counts.items() if n >= _FEWEST_ROWS}
    figures = {"known": known, "missing": len(rows) - known, "sums": sums, "categories": categories}
    return blank.model_copy(update=figures)


def _count_categories(cells: Cells, rows: Array) -> dict[str, int]:
    names = dict[str, str]()
    counts = dict[str, int]()
    by_value = np.bincount(cells.codes[rows], minlength=len(cells.values))
    for value in np.flatnonzero(~cells.missing):
        name = names.setdefault(category_key(cells.spellings[value]), cells.spellings[value])
        counts[name] = counts.get(name, 0) + int(by_value[value])
    return counts


def _are_codes(cells: Cells) -> bool:
    if not cells.matches(r"^0\d+$").any() or not cells.matches(r"^\d+$")[cells.known].all():
        return False
    lengths = set(pc.utf8_length(cells.values.filter(cells.known)).to_pylist())
    return looks_like_id(cells.heading, *POSTCODES) or (len(lengths) == 1 and min(lengths) >= 5)


def _count_rows(cells: Cells, numbers: Array) -> bool:
    if not never_repeat(cells, numbers):
        return False
    steps = np.diff(numbers)
    return bool(np.ptp(numbers) < 2 * len(numbers) or (steps > 0).all() or (steps < 0).all())
