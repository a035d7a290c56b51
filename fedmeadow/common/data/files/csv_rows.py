"""The rows of a CSV file, as spreadsheets and people save it, or of JSON Lines."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fedmeadow.common.errors import InputError
from fedmeadow.common.text_file import read_text_file

LARGEST_TABLE = 256 << 20
_SEPARATORS = ",;\t|"
LINES_ABOVE_HEADINGS = 50
_END = "\1"  # a last row of ours, which a quote that is not closed swallows

Row = tuple[int, list[str]]  # its line, and its cells
HeadingTest = Callable[[list[str]], bool]


class Line(NamedTuple):
    """A line that may hold the headings, split in one way."""

    number: int
    separator: str
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    headings: list[str]
    rows: Iterator[Row]  # each with at least as many cells
    notes: list[str]


def read_table(file: Path, *tests: HeadingTest) -> Sheet | None:
    """Its headings are the line that passes the earliest test, or else the first full line."""
    text, notes = table_text(file)
    if file.suffix.lower() == ".jsonl":
        return json_lines(file, text, notes)
    lines = io.StringIO(text)
    above = list(islice(lines, LINES_ABOVE_HEADINGS))
    found = find_headings(split_every_way(file, above), tests)
    if found is None:
        return None
    rest = chain(above[found.number :], lines)
    return Sheet(found.cells, _rows(file, rest, *found), notes)


def table_text(file: Path) -> tuple[str, list[str]]:
    """And notes."""
    saved = read_text_file(file, LARGEST_TABLE)
    return saved.text.replace("\0", "").rstrip("\x1a"), saved.notes


def top_lines(file: Path) -> list[Line]:
    """Nothing, unless it is text."""
    with suppress(InputError):
        return split_every_way(file, table_text(file)[0].split("\n")[:LINES_ABOVE_HEADINGS])
    return []


def split_every_way(file: Path, lines: list[str]) -> list[Line]:
    return [
        Line(number, separator, _cells(file, line.lstrip("# "), separator))
        for number, line in enumerate(lines, start=1)
        for separator in _SEPARATORS
    ]


def find_headings(lines: list[Line], tests: Sequence[HeadingTest]) -> Line | None:
    widths = Counter(len(line.cells) for line in lines if len(line.cells) > 1)
    width = max(widths, key=lambda own: (widths[own], own), default=2)

    def is_full(cells: list[str]) -> bool:
        return len(cells) == width and sum(map(bool, cells)) >= max(2, 0.7 * width)

    return next((line for test in (*tests, is_full) for line in lines if test(line.cells)), None)


def json_lines(file: Path, text: str, notes: list[str]) -> Sheet:
    records = {}
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                records[number] = {key: _json_cell(v) for key, v in json.loads(line).items()}
        except (AttributeError, RecursionError, ValueError):
            raise InputError(f"{file}, line {number}: not one JSON object.") from None
    headings = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = ((number, [own.get(key, "") for key in headings]) for number, own in records.items())
    return Sheet(headings, rows, notes)


def _json_cell(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else _tidy(str(value))


def _cells(file: Path, line: str, separator: str) -> list[str]:
    try:
        return list(map(_tidy, next(csv.reader([line], delimiter=separator), [])))
    except csv.Error:
        raise InputError(f"{file} is not a CSV file.") from None


def _rows(
    file: Path, lines: Iterator[str], above: int, separator: str, headings: list[str]
) -> Iterator[Row]:
    reader = csv.reader(chain(lines, ["\n", _END]), delimiter=separator, skipinitialspace=True)
    end = above
    try:
        for raw in reader:
            line = end + 1
            end = above + reader.line_num
            cells = list(map(_tidy, raw))
            if raw == [_END]:
                return
            # A cell of several lines is a note, unless one of those lines is a whole row.
            inner = (text for cell in raw for text in cell.split("\n")[1:])
            if any(
                text == _END or text.count(separator) >= max(len(headings) - 1, 2) for text in inner
            ):
                raise InputError(f"{file}, line {line}: a double quote is not closed on its row.")
            is_comment = cells and cells[0].startswith("#") and not any(cells[1:])
            if not any(cells) or is_comment or cells == headings:
                continue
            if any(cells[len(headings) :]):
                raise InputError(
                    f"{file}, line {line}: more cells than headings. Put a cell that holds "
                    f"{separator!r} in double quotes."
                )
            yield line, cells + [""] * (len(headings) - len(cells))
    except csv.Error as error:
        raise InputError(f"{file}, line {end + 1}: {error}. Is a quote not closed?") from None


def _tidy(cell: str) -> str:
    """Without padding, invisible marks, or the ="..." that makes Excel keep a cell as text."""
    cell = re.sub("[\u200b\ufeff]", "", cell).strip()
    return cell[2:-1] if re.fullmatch(r'=".*"', cell) else cell.strip('"').strip()
