"""Which row of a file holds its headings, if any does."""

from dataclasses import dataclass
from pathlib import Path

from fedmeadow.common.data.files.csv_rows import Line, find_headings
from fedmeadow.common.data.files.frame import is_data, numbered_headings
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import heading_key


@dataclass(frozen=True)
class Wanted:
    """Headings by which to know the row: those of the labels, or a model's columns."""

    headings: tuple[str, ...]
    alone: bool = False  # whether the file may be a single column

    def count_in(self, cells: list[str]) -> int:
        """A heading that is a number may as well be a value."""
        keys = {key for key in map(heading_key, self.headings) if key and not key.isdecimal()}
        return len(keys.intersection(map(heading_key, cells)))

    def is_in(self, headings: list[str]) -> bool:
        return not set(map(heading_key, self.headings)).isdisjoint(map(heading_key, headings))


def read_headings(file: Path, lines: list[Line], wanted: Wanted) -> tuple[Line, list[str]]:
    """And notes. Without a row of headings, the columns are called 1, 2 and so on."""
    counts = {id(line.cells): wanted.count_in(line.cells) for line in lines}
    named = [line.cells for line in lines if counts[id(line.cells)]]
    widest = max((sum(map(bool, cells)) for cells in named), default=0)

    def is_named(cells: list[str]) -> bool:  # not a line of a preamble, such as "Label: v2"
        return counts[id(cells)] > 0 and 2 * sum(map(bool, cells)) > max(widest, 2)

    found = find_headings(lines, [is_named])
    first = next((line for line in lines if any(line.cells)), None)
    if first is None:
        raise InputError(f"{file} is empty.")
    if wanted.alone and not (found and counts[id(found.cells)]):
        if len(first.cells) == 1 and counts[id(first.cells)]:
            return first, []
        if file.suffix.lower() == ".txt":
            return Line(0, first.separator, [wanted.headings[0]]), []
    if found is None:
        if wanted.alone:
            return first, []
        raise InputError(
            f"{file} has no row of headings. Its columns must be separated by commas, semicolons, "
            "tabs or bars."
        )
    above = {line.number for line in lines if line.number < found.number and any(line.cells)}
    notes = [f"The table of {file} begins on line {found.number}."] * bool(above)
    if counts[id(found.cells)] or not is_data(found.cells):
        return found, notes
    headings = numbered_headings(len(found.cells))
    notes.append(f"{file} has no headings, so its columns are called 1 to {len(headings)}.")
    return Line(found.number - 1, found.separator, headings), notes
