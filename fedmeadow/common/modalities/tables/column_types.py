"""What a column holds. Its values decide, and its heading only hints."""

import numpy as np
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells.column import ENOUGH_ROWS, Cells
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.tables.redcap import is_bookkeeping
from fedmeadow.common.names.column_kinds import MOST_CATEGORIES, Holds, Remark
from fedmeadow.common.names.column_roles import looks_like_id, words_of

_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]+(\d\d?|\pL{3,9})[-/. ]+\d\d(\d\d)?"
    r"|\pL{3,9}\.? \d\d?, \d{4})([t ]\d\d?:.*)?$"
)
POSTCODES = ("zip", "zipcode", "postcode", "plz", "icd")
_CODES = (*POSTCODES, "code")
_IDS = ("id", "uid", "uuid", "key", "mrn", "patient", "subject")
# An index or a number is a measurement, unless it is that of one of these.
_RECORDS = ("row", "line", "record", "case", "serial", "sample", "account", "order", "ticket")
_NEARLY_ALL = 0.9
_COINCIDENCES = 5  # that measurements would be expected to have
_COPIED = 50  # one row in so many may be a copy, with its number
_LONG_CODE = 5  # digits


def type_of(values: Values, heading: str) -> Holds:
    """Say what a column holds, as far as the settings leave that open."""
    stated = values.stated(heading)
    cells = values.cells(heading)
    if not cells.known.any():
        return "nothing"
    if not stated.is_kept and is_bookkeeping(cells, values.table):
        return "bookkeeping"
    if stated.is_category:
        return "categories" if stated.categories else type_of_words(cells, is_stated=True)
    if stated.type == "yes-no":
        return "yes-no"
    if cells.is_yes_no:
        return "categories" if _has_none_for_no(cells) and not stated.is_number else "yes-no"
    if stated.is_number:
        return "numbers"
    unit = cells.unit
    if not are_mostly(~np.isnan(cells.numerals.factors(unit)), cells):
        if cells.is_identifier() and _seldom_repeats(cells, 0.5):
            return "identifiers"
        return "dates" if are_dates(cells) else type_of_words(cells)
    numbers = values.numbers(heading)
    if not unit and _identify_rows(cells, numbers[~np.isnan(numbers)]):
        return "identifiers"
    return type_of_words(cells) if not unit and _are_codes(cells, numbers) else "numbers"


def type_of_words(cells: Cells, is_stated: bool = False) -> Holds:
    """Say what a column holds whose cells are names, and no quantities."""
    held = cells.counts[~cells.missing].sum()
    kinds = (~cells.missing).sum()
    if kinds <= MOST_CATEGORIES and (is_stated or held < ENOUGH_ROWS or 2 * kinds <= held):
        return "categories"
    if cells.is_prose():
        return "prose"
    return "identifiers" if kinds == held else "many categories"


def are_mostly(numbers: Array, cells: Cells) -> bool:
    """Say whether these values make a column of numbers, in which other cells are then faults."""
    kinds = numbers.sum()
    words = (cells.known & ~numbers).sum()
    if not (kinds and words):
        return bool(kinds)
    most = 2 * cells.counts[numbers].sum() > cells.counts[cells.known].sum()
    is_switch = cells.matches(r"^[01]([.,]0+)?$")[numbers].all() and cells.yes_or_no.any()
    return bool((most and not is_switch) or kinds > max(10, words))


def are_dates(cells: Cells) -> bool:
    """Say whether most cells are dates."""
    if not cells.matches(r"\d.*[-/. ].*\d\d").any():  # the full pattern is slow to compile
        return False
    return bool(2 * cells.counts[cells.matches(_DATE)].sum() > cells.counts[cells.known].sum())


def _has_none_for_no(cells: Cells) -> bool:
    """Beside nothing but yeses, "none" is the other answer and no gap."""
    return bool(cells.yes[cells.known].all() and (cells.matches("^none$") & ~cells.missing).any())


def remarks_on_numbers(cells: Cells, numbers: Array) -> list[Remark]:
    """Return what suggests that a column of numbers measures nothing after all."""
    found: dict[Remark, object] = {
        "never repeats": never_repeat(cells, numbers),
        "leading zeros": cells.matches(r"^0\d+$").any(),
    }
    return [remark for remark, applies in found.items() if applies]


def never_repeat(cells: Cells, numbers: Array) -> bool:
    """Say whether each row has another whole number. Those with decimals seldom repeat anyway."""
    return len(cells.values) == len(numbers) >= ENOUGH_ROWS and bool((numbers % 1 == 0).all())


def _identify_rows(cells: Cells, numbers: Array) -> bool:
    """Say whether the known numbers are row numbers or ids. Their order proves nothing."""
    if not len(numbers) or (numbers % 1).any():
        return False
    if cells.is_unnamed:  # then they may begin again in each file
        return cells.is_identifier()
    words = words_of(cells.heading)
    if words and words[-1] in _IDS:
        return _seldom_repeats(cells, 0.5)
    is_hinted = looks_like_id(cells.heading, "index")
    is_plain = is_hinted and (len(words) == 1 or bool(set(words) & set(_RECORDS)))
    if is_plain and (_seldom_repeats(cells, _NEARLY_ALL) or _count_up(numbers)):
        return True
    kinds = len(np.unique(numbers))
    if kinds < max(ENOUGH_ROWS, len(numbers) - len(numbers) // _COPIED):
        return False
    span = np.ptp(numbers)
    would_repeat = kinds == len(numbers) and kinds**2 > 2 * _COINCIDENCES * span
    return bool(span < 2 * kinds or (is_hinted and would_repeat))


def _count_up(numbers: Array) -> bool:
    """Say whether they count the rows of each file or site."""
    return len(numbers) >= ENOUGH_ROWS and bool((np.diff(numbers) == 1).mean() >= _NEARLY_ALL)


def _seldom_repeats(cells: Cells, share: float) -> bool:
    """Say whether more than this share of the rows have a value of their own."""
    kinds = (~cells.missing).sum()
    is_enough = kinds >= min(ENOUGH_ROWS, len(cells.codes))
    return bool(is_enough and kinds > share * cells.counts[~cells.missing].sum())


def _are_codes(cells: Cells, numbers: Array) -> bool:
    """Say whether the numbers name things, as postcodes and diagnoses do."""
    words = words_of(cells.heading)
    hint = words[-1] if words and "of" not in words else ""  # not in "lines of code"
    known = numbers[~np.isnan(numbers)]
    if hint in _CODES or (hint in _IDS and not (known % 1).any()):
        return True
    if not cells.matches(r"^0\d+$").any() or not cells.matches(r"^\d+$")[cells.known].all():
        return False
    lengths = pc.utf8_length(cells.values.filter(cells.known)).to_numpy()
    if lengths.min() == lengths.max() >= _LONG_CODE:
        return True
    # Measurements that are padded to one width fill their range.
    kinds = len(lengths)
    is_padded = kinds >= ENOUGH_ROWS and lengths.min() == lengths.max()
    return type_of_words(cells) == "categories" and not (is_padded and np.ptp(known) < 3 * kinds)
