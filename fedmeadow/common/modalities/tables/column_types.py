"""What a column holds, and what is suspicious about it."""

import numpy as np
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells import ENOUGH_ROWS, Cells, Values
from fedmeadow.common.modalities.tables.spec import LONGEST_NAME, ColumnSummary
from fedmeadow.common.names.column_kinds import MOST_CATEGORIES, Holds, Remark
from fedmeadow.common.names.column_roles import looks_like_id
from fedmeadow.common.names.spelling import column_key, tidy_name

_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]+(\d\d?|\pL{3,9})[-/. ]+\d\d(\d\d)?"
    r"|\pL{3,9}\.? \d\d?, \d{4})([t ]\d\d?:.*)?$"
)
_CODES = ("zip", "zipcode", "postcode", "plz", "icd")
_SENTINELS = (-9999, -999, -99, 999, 9999, 99999, 999999)


def blank_summary(values: Values, heading: str) -> ColumnSummary:
    """Say what a column holds."""
    name = tidy_name(heading)[:LONGEST_NAME]
    cells = values.cells(heading)
    listed = column_key(heading) in map(column_key, values.data.category_columns)
    measures = column_key(heading) in map(column_key, values.data.number_columns)
    holds = _holds(cells, listed, measures)
    remarks: list[Remark] = []
    if holds == "numbers":
        numbers = values.numbers(heading)
        if not measures and _counts_rows(cells, numbers):
            return ColumnSummary(name=name, holds="identifiers")
        remarks += _of_numbers(cells, numbers)
    return ColumnSummary(name=name, holds=holds, remarks=tuple(remarks))


def _holds(cells: Cells, listed: bool, measures: bool) -> Holds:
    if not cells.known.any():
        return "nothing"
    if not listed:
        if cells.is_yes_no:
            return "yes-no"
        if measures:
            return "numbers"
        if cells.is_identifier():
            return "identifiers"
        if _are_numbers(cells) and not _are_codes(cells):
            return "numbers"
        if 2 * cells.counts[cells.matches(_DATE)].sum() > cells.counts[cells.known].sum():
            return "dates"
    held = cells.counts[~cells.missing].sum()
    kinds = (~cells.missing).sum()
    if kinds <= MOST_CATEGORIES and (listed or held < ENOUGH_ROWS or 2 * kinds <= held):
        return "categories"
    if cells.is_prose():
        return "prose"
    return "identifiers" if kinds == held else "many categories"


def _are_numbers(cells: Cells) -> bool:
    """A site may write words for numbers, which must then be named and not taken as such."""
    numbers = cells.numerals.are_numbers
    kinds = numbers.sum()
    words = (cells.known & ~numbers).sum()
    most = 2 * cells.counts[numbers].sum() > cells.counts[cells.known].sum()
    is_switch = cells.matches(r"^[01]([.,]0+)?$")[numbers].all() and cells.yes_or_no.any()
    return bool((most and not is_switch) or kinds > max(10, words))


def _are_codes(cells: Cells) -> bool:
    """Say whether leading zeros show that the numbers measure nothing, as in postcodes."""
    if not cells.matches(r"^0\d+$").any() or not cells.matches(r"^\d+$")[cells.known].all():
        return False
    lengths = set(pc.utf8_length(cells.values.filter(cells.known)).to_pylist())
    return looks_like_id(cells.heading, *_CODES) or (len(lengths) == 1 and min(lengths) >= 5)


def _counts_rows(cells: Cells, numbers: Array) -> bool:
    """Whole numbers that never repeat, and are nearly consecutive or in the order of the rows."""
    if not _never_repeat(cells, numbers):
        return False
    steps = np.diff(numbers)
    return bool(np.ptp(numbers) < 2 * len(numbers) or (steps > 0).all() or (steps < 0).all())


def _never_repeat(cells: Cells, numbers: Array) -> bool:
    """Measurements with decimals seldom do, so only whole numbers count."""
    return len(cells.values) == len(numbers) >= ENOUGH_ROWS and bool((numbers % 1 == 0).all())


def _of_numbers(cells: Cells, numbers: Array) -> list[Remark]:
    is_sentinel = np.isin(numbers, _SENTINELS)
    others = np.abs(numbers[~is_sentinel & ~np.isnan(numbers)])
    found: dict[Remark, object] = {
        "never repeats": _never_repeat(cells, numbers),
        "leading zeros": cells.matches(r"^0\d+$").any(),
        "sentinel": is_sentinel.any()
        and np.abs(numbers[is_sentinel]).max() > 1.5 * others.max(initial=0),
    }
    return [remark for remark, applies in found.items() if applies]
