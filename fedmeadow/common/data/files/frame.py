"""The cells of a file, or of a source's files, as columns of text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.formats import ARFF, JSON_LINES, ending
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.column_kinds import MOST_COLUMNS
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices

MOST_ROWS = 2_000_000
MOST_CELLS = 50_000_000


@dataclass(frozen=True, eq=False)
class Frame:
    """One file's cells, with the line on which each row begins."""

    file: Path
    headings: list[str]
    columns: list[pa.StringArray]
    lines: Array
    notices: Notices = field(default_factory=Notices)  # on how it was read
    separator: str = ""  # empty if the file stores numbers as numbers, which have a point here
    ranked_groups: bool = False  # whether its groups are the numbers of a rehearsal

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def places(self) -> dict[str, int]:
        """Each column's place, by its `column_key`."""
        return {column_key(heading): place for place, heading in enumerate(self.headings)}

    @cached_property
    def unit(self) -> str:
        """The word for what `lines` counts."""
        return "line" if self.separator or ending(self.file) in (*JSON_LINES, ARFF) else "row"

    def where(self, row: int) -> str:
        """Return the place of a row, for a message."""
        return f"{self.file}, {self.unit} {self.lines[row]}"

    def without(self, rows: Array) -> Self:
        """Return the frame less the rows at these places."""
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self)), rows)
        columns = [cells.take(kept) for cells in self.columns]
        return replace(self, columns=columns, lines=self.lines[kept])


@dataclass(frozen=True, eq=False)
class Joined:
    """A source's files as one table, with their columns matched by name."""

    name: str
    frames: list[Frame]

    def __post_init__(self) -> None:
        check_size(self.name, len(self), len(self.headings))

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def starts(self) -> Array:
        """The first row of each file, and last the number of all rows."""
        return np.cumsum([0, *map(len, self.frames)])

    @cached_property
    def _headings(self) -> dict[str, str]:
        by_key: dict[str, str] = {}
        for frame in self.frames:
            for heading in frame.headings:
                by_key.setdefault(column_key(heading), heading)
        return by_key

    @property
    def headings(self) -> list[str]:
        """Every column's heading, as the first file that has it spells it."""
        return list(self._headings.values())

    def has(self, heading: str) -> bool:
        """Return whether any of the files has this column."""
        return column_key(heading) in self._headings

    def column(self, heading: str, everywhere: bool = True) -> pa.StringArray:
        """Return a column. Unless it must be `everywhere`, it is empty in a file that lacks it."""
        parts = []
        for frame in self.frames:
            place = frame.places.get(column_key(heading))
            if place is None and everywhere:
                hint = suggest(heading, frame.headings[:50])
                raise InputError(f"{frame.file} has no column '{heading}'. {hint}")
            parts.append(pa.repeat("", len(frame)) if place is None else frame.columns[place])
        return pa.concat_arrays(parts)

    def place(self, row: int) -> tuple[Frame, int]:
        """Return the frame that a row came from, and its place there."""
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.frames[number], row - int(self.starts[number])

    def where(self, row: int) -> str:
        """Return the place of a row, for a message."""
        frame, row_in_frame = self.place(row)
        return frame.where(row_in_frame)


def check_size(file: Path | str, rows: int, columns: int) -> None:
    """Refuse a table past one of the limits."""
    _check_limit(file, "rows", rows, MOST_ROWS)
    check_cells(file, rows, columns)


def check_cells(file: Path | str, rows: int, columns: int) -> None:
    """Refuse a file past the limits that hold for a manifest too, which may have more rows."""
    _check_limit(file, "columns", columns, MOST_COLUMNS)
    _check_limit(file, "cells", rows * columns, MOST_CELLS)


def _check_limit(file: Path | str, what: str, count: int, most: int) -> None:
    if count > most:
        raise InputError(f"{file} has more than {most:,} {what}, which is the limit.")


def tidy_cell(cell: str) -> str:
    """Return a name without padding, invisible marks, quotes, or Excel's ="..." around text."""
    cell = re.sub("[\u200b\ufeff]", "", cell).strip()
    return cell[2:-1] if re.fullmatch(r'=".*"', cell) else cell.strip('"').strip()


def string_columns(rows: Sequence[Sequence[str]], width: int) -> list[pa.StringArray]:
    """Return the columns of these rows. A short row ends in empty cells."""
    return [
        pa.array([cells[place] if place < len(cells) else "" for cells in rows], pa.string())
        for place in range(width)
    ]


def as_mask(found: pa.BooleanArray) -> Array:
    """Return Arrow's booleans as NumPy's."""
    mask: Array = found.to_numpy(zero_copy_only=False)
    return mask


def distinct(cells: pa.StringArray) -> tuple[pa.StringArray, Array]:
    """Return a column's different values, and each cell's place among them."""
    encoded = cells.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()
