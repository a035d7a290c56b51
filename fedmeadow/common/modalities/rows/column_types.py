"""What a column holds, and what is suspicious about it."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells import Cells, Values
from fedmeadow.common.names.column_kinds import MOST_CATEGORIES, Holds, Remark
from fedmeadow.common.names.column_roles import heading_key, looks_like_id
from fedmeadow.common.names.spelling import column_key

_ENOUGH = 20  # rows, to judge a column by how its values repeat
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]+(\d\d?|\pL{3,9})[-/. ]+\d\d(\d\d)?"
    r"|\pL{3,9}\.? \d\d?, \d{4})([t ]\d\d?:.*)?$"
)
_CODES = ("zip", "zipcode", "postcode", "plz", "icd")
_SENTINELS = (-9999, -999, -99, 999, 9999, 99999, 999999)
_SAMPLE = 5_000  # rows on which a column is tried against the labels
_GIVEN_AWAY = 0.02  # of the errors that the commonest class would make


@dataclass(frozen=True)
class Nature:
    """What a column holds, and what is suspicious about it."""

    holds: Holds
    remarks: tuple[Remark, ...] = ()


def nature_of(values: Values, heading: str, rows: Array, groupings: list[Array]) -> Nature:
    """Return what a column holds. `groupings` class the training `rows` by their targets."""
    cells = values.cells(heading)
    listed = column_key(heading) in map(column_key, values.data.category_columns)
    measures = column_key(heading) in map(column_key, values.data.number_columns)
    holds = _holds(cells, listed, measures)
    remarks: list[Remark] = []
    if holds == "numbers":
        numbers = values.numbers(heading)
        if not measures and _counts_rows(cells, numbers):
            return Nature("identifiers")
        remarks += _of_numbers(cells, numbers)
    if holds in ("numbers", "yes-no", "categories"):
        by_row = cells.categories[1] if holds == "categories" else values.numbers(heading)
        if any(_gives_away(by_row[rows], labels, holds != "categories") for labels in groupings):
            remarks.append("gives the label away")
    return Nature(holds, tuple(remarks))


def is_prose(cells: Cells) -> bool:
    """Say whether the cells have several words, or as many signs, and are seldom the same."""
    known = cells.values.filter(~cells.missing)[:1000]
    if not len(known) or 4 * len(cells.values) < min(cells.counts[~cells.missing].sum(), 400):
        return False
    words = pc.count_substring_regex(known, r"\pL\pM*[^\pL\pM]*\s").to_numpy() + 1
    signs = pc.count_substring_regex(known, r"\p{Han}|\p{Hiragana}|\p{Thai}").to_numpy()
    return bool((words + signs / 2).mean() >= 4)


def is_identifier(cells: Cells) -> bool:
    """Say whether a column has an identifier's heading, and as many values as one would."""
    heading = cells.heading
    known = ~cells.missing
    named = looks_like_id(heading, "index", "key", "uuid", "mrn", "patient", "subject")
    named = named and not heading_key(heading).endswith(("name", "code"))
    unnamed = re.fullmatch(r"\(column \d+\)|unnamed: \d+|__index_level_\d+__|#", heading.lower())
    varied = known.sum() >= max(min(_ENOUGH, len(cells.codes)), cells.counts[known].sum() / 20)
    return bool((named or unnamed) and varied and not cells.matches(r"^-?\d*[.,]\d*[1-9]$").any())


def _holds(cells: Cells, listed: bool, measures: bool) -> Holds:
    if not cells.known.any():
        return "nothing"
    if not listed:
        if cells.is_yes_no:
            return "yes-no"
        if measures:
            return "numbers"
        if is_identifier(cells):
            return "identifiers"
        if _are_numbers(cells) and not _are_codes(cells):
            return "numbers"
        if 2 * cells.counts[cells.matches(_DATE)].sum() > cells.counts[cells.known].sum():
            return "dates"
    held = cells.counts[~cells.missing].sum()
    kinds = (~cells.missing).sum()
    if kinds <= MOST_CATEGORIES and (listed or held < _ENOUGH or 2 * kinds <= held):
        return "categories"
    if is_prose(cells):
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
    return len(cells.values) == len(numbers) >= _ENOUGH and bool((numbers % 1 == 0).all())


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


def _gives_away(column: Array, labels: Array, ordered: bool) -> bool:
    """Whether this column alone tells the labels, by its value or by a threshold for each."""
    step = len(labels) // _SAMPLE + 1
    column = column[::step]
    labels = labels[::step].astype(np.int64)
    counts = np.bincount(labels, minlength=1)
    missed = len(labels) - counts.max()
    if missed < _ENOUGH / 2:
        return False
    values, places = np.unique(column, return_inverse=True)
    if ordered and 4 * len(values) > len(labels):
        places = _cut_by_classes(column, labels)
    cells, held = np.unique(places * len(counts) + labels, return_counts=True)
    best = np.zeros(places.max() + 1, np.int64)
    np.maximum.at(best, cells // len(counts), held)
    return bool(4 * len(best) <= len(labels) and len(labels) - best.sum() <= _GIVEN_AWAY * missed)


def _cut_by_classes(column: Array, labels: Array) -> Array:
    """A stretch of the values for each class, in the order of their medians; and one for gaps."""
    known = ~np.isnan(column)
    classes, sizes = np.unique(labels[known], return_counts=True)
    medians = [np.median(column[known & (labels == label)]) for label in classes]
    cuts = np.sort(column[known])[np.cumsum(sizes[np.argsort(medians)]) - 1]
    places: Array = np.searchsorted(cuts, column)  # NaN sorts last
    return places
