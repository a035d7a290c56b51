"""Which row of a file holds its headings, if any does."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import heading_key
from fedmeadow.common.notices import Notices

LINES_ABOVE_HEADINGS = 50
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")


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


@dataclass(frozen=True)
class Wanted:
    """How to know the row of headings among titles and data.

    Attributes:
        headings: The row has one of these: the label's, or those of a model's columns.
        beside: A row that also has one of these is preferred.
        alone: Whether the file may be a single column.
        may_lack: Whether a first row of numbers is data, and the columns are then numbered.
    """

    headings: tuple[str, ...]
    beside: tuple[str, ...] = ()
    alone: bool = False
    may_lack: bool = True

    def names(self, line: Line) -> bool:
        """Return whether the line has a wanted heading. A number may as well be a value."""
        words = [heading for heading in self.headings if not heading_key(heading).isdecimal()]
        return _shares(words, line.cells)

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
    found = _named_line(lines, wanted) or _first_full_line(lines)
    is_named = found is not None and wanted.names(found)
    if wanted.alone and not is_named:
        if len(first.cells) == 1 and wanted.names(first):
            return first
        if file.suffix.lower() == ".txt":
            return Line(0, first.separator, [wanted.headings[0]])
    if found is None:
        if wanted.alone:
            return first
        raise NoHeadingsError(
            f"{file} has no row of headings. Its columns must be separated by commas, semicolons, "
            "tabs or bars."
        )
    if first.number < found.number:
        notices.note(f"The table of {file} begins on line {found.number}.")
    if is_named or not wanted.may_lack or not _is_data(found.cells):
        return found
    headings = [str(number) for number in range(1, len(found.cells) + 1)]
    notices.note(f"{file} has no headings, so its columns are called 1 to {len(headings)}.")
    return Line(found.number - 1, found.separator, headings)


def _named_line(lines: list[Line], wanted: Wanted) -> Line | None:
    named = [line for line in lines if wanted.names(line)]
    widest = max((line.filled for line in named), default=0)
    preferred = [line for line in named if _shares(wanted.beside, line.cells)]
    # A much shorter line belongs to a preamble, as "Label: v2" does.
    wide = [line for line in named if 2 * line.filled > max(widest, 2)]
    return next(iter(preferred + wide), None)


def _first_full_line(lines: list[Line]) -> Line | None:
    """Return the first line that has the commonest width, with most of its cells filled."""
    widths = Counter(len(line.cells) for line in lines if len(line.cells) > 1)
    usual = max(widths, key=lambda width: (widths[width], width), default=2)
    enough = max(2, 0.7 * usual)
    full = (line for line in lines if len(line.cells) == usual and line.filled >= enough)
    return next(full, None)


def _shares(headings: Sequence[str], cells: Sequence[str]) -> bool:
    keys = set(map(heading_key, headings)) - {""}
    return not keys.isdisjoint(map(heading_key, cells))


def _is_data(cells: Sequence[str]) -> bool:
    """Return whether a row holds values. Headings may count up, as years and pandas' do."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    whole = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 10]
    counts_up = len(whole) == len(numbers) > 2 and all(b == a + 1 for a, b in pairwise(whole))
    return bool(numbers) and 4 * len(numbers) >= len(cells) and not counts_up
