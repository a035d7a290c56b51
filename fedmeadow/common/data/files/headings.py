"""Which row of a file holds its headings, if any does."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.formats import ending
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import heading_key
from fedmeadow.common.notices import Notices

LINES_ABOVE_HEADINGS = 50
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_ONE_WORD = re.compile(r"[A-Za-z_][\w.]{0,30}", re.ASCII)


class NoHeadingsError(InputError):
    """A file is empty, or none of its first lines is a row of cells."""


class Line(NamedTuple):
    """A line that may hold the headings, split in one way."""

    number: int
    separator: str
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that hold something."""
        return sum(map(bool, self.cells))

    @property
    def shape(self) -> tuple[str, int]:
        """What the rows of one table share: their separator and their number of cells."""
        return self.separator, len(self.cells)


@dataclass(frozen=True)
class Wanted:
    """How to read a file, and how to know its row of headings among titles and data.

    Attributes:
        headings: The row has one of these: the label's, or those of a model's columns.
        beside: A row that also has one of these is preferred.
        alone: Whether the file may be a single column.
        may_lack: Whether a first row of values is data, and the columns are then numbered.
        by_line: Whether each line of a .txt file is one cell, whatever it holds.
        encoding: The code page of a file that is not Unicode, if that is known.
        as_0_3: As `Data.as_0_3`.
    """

    headings: tuple[str, ...]
    beside: tuple[str, ...] = ()
    alone: bool = False
    may_lack: bool = True
    by_line: bool = False
    encoding: str = ""
    as_0_3: bool = False

    def saved(self, data: Data) -> Self:
        """Return it with what the keys say of how the files were saved."""
        return replace(self, encoding=data.code_page, as_0_3=self.as_0_3 or data.as_0_3)

    def names(self, line: Line) -> bool:
        """Return whether the line has a wanted heading. A number may as well be a value."""
        words = [heading for heading in self.headings if not heading_key(heading).isdecimal()]
        # A wide table's first lines hold many thousands of numbers, and none is a word.
        return _shares(words, [cell for cell in line.cells if not NUMBER.fullmatch(cell)])

    def is_in(self, headings: Sequence[str]) -> bool:
        """Return whether a file with these headings has a wanted column."""
        return _shares(self.headings, headings)


def read_headings(file: Path, lines: list[Line], wanted: Wanted, notices: Notices) -> Line:
    """Return the row of headings among a file's first lines.

    A file without one gets the headings 1, 2 and so on, as if they stood above its first row.
    """
    first = next((line for line in lines if line.filled), None)
    if first is None:
        raise NoHeadingsError(f"{file} is empty.")
    found = named_line(lines, wanted) or first_full_line(lines, wanted.as_0_3)
    is_named = found is not None and wanted.names(found)
    is_table = found is not None and _heads_a_table(found, lines, is_named)
    if wanted.alone and not is_table and not wanted.as_0_3:
        return _single_heading(file, first, wanted, notices)
    if wanted.alone and not is_named:
        if len(first.cells) == 1 and wanted.names(first):
            return first
        if ending(file) == ".txt":
            return Line(0, first.separator, [wanted.headings[0]])
    if found is None:
        if wanted.alone:
            return first
        raise NoHeadingsError(
            f"{file} has no row of headings. Its columns must be separated by commas, semicolons, "
            "tabs, bars or blanks."
        )
    if first.number < found.number:
        notices.note(f"The table of {file} begins on line {found.number}.")
    if is_named or not wanted.may_lack:
        return found
    if not (_has_numbers(found.cells) or (not wanted.as_0_3 and _recurs(found, lines))):
        if wanted.alone:
            notices.note(f"Line {found.number} of {file} is read as its headings.")
        return found
    headings = [str(number) for number in range(1, len(found.cells) + 1)]
    notices.note(f"{file} has no headings, so its columns are called 1 to {len(headings)}.")
    return Line(found.number - 1, found.separator, headings)


def named_line(lines: list[Line], wanted: Wanted) -> Line | None:
    """Return the first line of several cells that has a wanted heading."""
    named = [line for line in lines if wanted.names(line)]
    widest = max((line.filled for line in named), default=0)
    preferred = [line for line in named if _shares(wanted.beside, line.cells)]
    # A much shorter line belongs to a preamble, as "Label: v2" does.
    wide = [line for line in named if 2 * line.filled > max(widest, 2)]
    return next(iter(preferred + wide), None)


def first_full_line(lines: list[Line], as_0_3: bool = False) -> Line | None:
    """Return the first line of the commonest shape that is no title."""
    if as_0_3:
        widths = Counter(len(line.cells) for line in lines if len(line.cells) > 1)
        usual = max(widths, key=lambda width: (widths[width], width), default=2)
        rows = [line for line in lines if len(line.cells) == usual]
        return next((line for line in rows if line.filled >= max(2, 0.7 * usual)), None)
    by_shape: dict[tuple[str, int], list[Line]] = {}
    for line in lines:
        if len(line.cells) > 1:
            by_shape.setdefault(line.shape, []).append(line)
    rows = max(by_shape.values(), key=_likeness_to_a_table, default=[])
    # A spreadsheet pads a title with empty cells, but a row of values may have gaps too.
    for line in rows:
        is_full = line.filled >= max(2, 0.7 * len(line.cells))
        if is_full or (line.filled > 2 and _has_numbers(line.cells)):
            return line
    return None


def share_of_numbers(rows: Sequence[Line]) -> float:
    """Return how many of the cells of these lines are numbers, from 0 to 1."""
    cells = [cell for line in rows for cell in line.cells[:100]]
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells) / max(len(cells), 1)


def _likeness_to_a_table(rows: list[Line]) -> tuple[int, bool, float, int]:
    """Texts hold commas but no tabs, and "1,5;2,5" is two numbers and not three cells."""
    return len(rows), rows[0].separator == "\t", share_of_numbers(rows), len(rows[0].cells)


def _heads_a_table(found: Line, lines: list[Line], is_named: bool) -> bool:
    """Say whether a line is the top of a table, and not one text with a comma among others."""
    split_alike = [line for line in lines if line.separator == found.separator and line.filled]
    above = [line for line in split_alike if line.number < found.number]
    if not above and is_named:
        return True
    if any(line.filled >= found.filled for line in above) or (above and not is_named):
        return False
    below = [line for line in split_alike if line.number > found.number]
    rows = [line for line in below if len(line.cells) >= len(found.cells)]
    return 2 * len(rows) > len(below)


def _single_heading(file: Path, first: Line, wanted: Wanted, notices: Notices) -> Line:
    """Return the heading of a file of one column, or else the wanted one above its first line."""
    if len(first.cells) == 1 and wanted.names(first):
        return first
    if ending(file) != ".txt":
        if len(first.cells) == 1 and _ONE_WORD.fullmatch(first.cells[0]):
            notices.note(f"'{first.cells[0]}' in {file} is read as its heading.")
            return first
        notices.note(f"{file} has no heading, so its first line is read like the others.")
    return Line(0, first.separator, [wanted.headings[0]])


def _shares(headings: Sequence[str], cells: Sequence[str]) -> bool:
    keys = set(map(heading_key, headings)) - {""}
    return not keys.isdisjoint(map(heading_key, cells))


def _has_numbers(cells: Sequence[str]) -> bool:
    """Return whether a row holds numbers as values. Headings may count up, as years do."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    whole = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 10]
    counts_up = len(whole) == len(numbers) > 2 and all(b == a + 1 for a, b in pairwise(whole))
    return bool(numbers) and 4 * len(numbers) >= len(cells) and not counts_up


def _recurs(found: Line, lines: list[Line]) -> bool:
    """Return whether half of a row's words come again in their columns, as values do."""
    # A row that is just the same may be the headings again.
    others = [line.cells for line in lines if line.shape == found.shape]
    others = [cells for cells in others if cells != found.cells]
    words = {n: cell for n, cell in enumerate(found.cells) if cell and not NUMBER.fullmatch(cell)}
    again = sum(any(cells[place] == word for cells in others) for place, word in words.items())
    return 2 * again >= len(words) > 0
