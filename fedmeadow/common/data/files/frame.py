"""One file's cells, as text, with the line on which each row begins."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import InputError
from fedmeadow.common.inputs.columns import MOST_COLUMNS
from fedmeadow.common.names.spelling import column_key

MOST_ROWS = 2_000_000
MOST_CELLS = 50_000_000
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True, eq=False)
class Frame:
    file: Path
    headings: list[str]
    columns: list[pa.StringArray]
    lines: Array
    notes: list[str] = field(default_factory=list)
    separator: str = ""  # empty if the file stores numbers as numbers, which have a point here
    ranked_groups: bool = False  # as in `Source`

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def places(self) -> dict[str, int]:
        """By `column_key`."""
        return {column_key(heading): place for place, heading in enumerate(self.headings)}

    def where(self, row: int) -> str:
        return f"{self.file}, {'line' if self.separator else 'row'} {self.lines[row]}"

    def only(self, rows: Array) -> Self:
        if len(rows) == len(self):
            return self
        return replace(self, columns=[c.take(rows) for c in self.columns], lines=self.lines[rows])


def check_size(file: Path | str, rows: int, columns: int) -> None:
    limits = (("rows", rows, MOST_ROWS), ("columns", columns, MOST_COLUMNS))
    for what, count, most in (*limits, ("cells", rows * columns, MOST_CELLS)):
        if count > most:
            raise InputError(f"{file} has more than {most:,} {what}, which is the limit.")


def is_data(cells: Sequence[str]) -> bool:
    """Whether a file's first row holds values. Headings may count up, as years and pandas' do."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    whole = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 10]
    counts_up = len(whole) == len(numbers) > 2 and set(np.diff(whole)) == {1}
    return bool(numbers) and 4 * len(numbers) >= len(cells) and not counts_up


def numbered_headings(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def tidied(frame: Frame) -> Frame:
    """Without padding, and without the rows and columns that hold nothing."""
    check_size(frame.file, len(frame), len(frame.headings))
    columns = list(map(_tidy, frame.columns))
    filled = np.zeros(len(frame), bool)
    repeats = np.full(len(frame), len(columns) > 1)
    kept = {}
    for place, (heading, cells) in enumerate(zip(frame.headings, columns, strict=True)):
        filled |= (own := as_mask(pc.not_equal(cells, "")))
        repeats &= as_mask(pc.equal(cells, heading))
        if heading or own.any():
            kept[place] = heading or f"(column {place + 1})"
    for key, count in Counter(map(column_key, kept.values())).items():
        if count > 1:
            twice = next(heading for heading in kept.values() if column_key(heading) == key)
            raise InputError(f"{frame.file} has two columns '{twice}'. Rename one.")
    frame = replace(frame, headings=list(kept.values()), columns=[columns[n] for n in kept])
    return frame.only(np.flatnonzero(filled & ~repeats))


def as_mask(found: pa.BooleanArray) -> Array:
    mask: Array = found.to_numpy(zero_copy_only=False)
    return mask


def distinct(cells: pa.StringArray) -> tuple[pa.StringArray, Array]:
    """The values, and each cell's place among them."""
    encoded = cells.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _tidy(cells: pa.StringArray) -> pa.StringArray:
    """Also without the ="..." that makes Excel keep a cell as text."""
    cells = pc.utf8_trim(pc.utf8_trim_whitespace(cells.fill_null("")), "\u200b\ufeff ")
    if not pc.any(pc.ends_with(cells, '"')).as_py():
        return cells
    return pc.replace_substring_regex(cells, r'^=?"\s*([^"]*?)\s*"$', r"\1")
