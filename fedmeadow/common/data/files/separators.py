"""The ways in which the first lines of delimited text may be split into cells."""

import csv
import re
from collections import Counter
from contextlib import suppress

from fedmeadow.common.data.files.frame import tidy_cell
from fedmeadow.common.data.files.headings import (
    NUMBER,
    Line,
    Wanted,
    first_full_line,
    named_line,
    share_of_numbers,
)

BLANK = " "  # it stands for any run of blanks and tabs
_SIGNS = ",;\t|"
_BETWEEN_BLANKS = re.compile(r'"(?:[^"\\]|\\.)*+"(?!\S)|\S+')
_THREE_NUMBERS = re.compile(rf"({NUMBER.pattern} +){{2}}{NUMBER.pattern}")


def split_lines(top: list[str], wanted: Wanted) -> list[Line]:
    """Return the lines split at each sign, or else at blanks if only those make them a table."""
    by_signs = [line for sign in _SIGNS for line in _split(top, sign)]
    by_signs.sort(key=lambda line: line.number)
    # Texts and read-me files have blanks too.
    if wanted.alone or not wanted.may_lack or wanted.as_0_3 or named_line(by_signs, wanted):
        return by_signs
    by_blanks = _split(list(map(single_blanks, top)), BLANK)
    return by_blanks if _are_columns(by_blanks, by_signs, wanted) else by_signs


def single_blanks(text: str) -> str:
    """Return the text with one blank between cells, and R's escaped quotes as CSV writes them."""
    lines = (BLANK.join(_BETWEEN_BLANKS.findall(line)) for line in text.split("\n"))
    return "\n".join(lines).replace('\\"', '""')


def _split(top: list[str], separator: str) -> list[Line]:
    lines = []
    for number, text in enumerate(top, start=1):
        with suppress(csv.Error):  # a cell too long for Python's reader is no heading
            cells = next(csv.reader([text.lstrip("# ")], delimiter=separator))
            lines.append(Line(number, separator, list(map(tidy_cell, cells))))
    return lines


def _are_columns(by_blanks: list[Line], by_signs: list[Line], wanted: Wanted) -> bool:
    filled = [line for line in by_blanks if line.filled]
    widths = Counter(len(line.cells) for line in filled)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    rows = [line for line in filled if len(line.cells) == width]
    # A title or the headings may be of another width.
    if width < 2 or len(filled) - len(rows) > max(1, len(filled) / 10):
        return False
    named = named_line(by_blanks, wanted)
    if named and len(named.cells) in (width, width - 1):
        return True
    other = first_full_line(by_signs)
    others = [line for line in by_signs if other and line.shape == other.shape]
    if other is None or 2 * len(others) < len(rows):
        return True
    if other.separator != "\t" or share_of_numbers(rows) < 0.5:
        return False
    # Tabs that only align the columns are doubled here and there, or stand before the last.
    is_aligned = len(other.cells) == width and len(others) < len(rows)
    return is_aligned or any(map(_THREE_NUMBERS.match, other.cells))
