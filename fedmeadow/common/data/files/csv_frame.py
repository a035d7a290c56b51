"""A CSV file as a frame. Arrow splits the rows, and only those of another width are read here."""

import csv
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.csv_rows import (
    LINES_ABOVE_HEADINGS,
    json_lines,
    split_every_way,
    table_text,
)
from fedmeadow.common.data.files.frame import Frame, check_size
from fedmeadow.common.data.files.headings import Wanted, read_headings
from fedmeadow.common.errors import InputError
from fedmeadow.common.text import some

_END = "\1"  # a last row of ours, which a quote that is not closed swallows
_BLOCK = 1 << 24  # bytes; no row may be longer
_RULE = "-=_|+:`~* \t"  # the characters of a line that is only drawn


class _OpenQuoteError(InputError):
    pass


def read_csv(file: Path, wanted: Wanted) -> Frame:
    text, notes = table_text(file)
    if file.suffix.lower() == ".jsonl":
        return _read_json_lines(file, text, notes)
    top = list(islice(io.StringIO(text[:_BLOCK]), LINES_ABOVE_HEADINGS))
    header, said = read_headings(file, split_every_way(file, top), wanted)
    width = len(header.cells)
    separator = header.separator
    check_size(file, 0, width)
    body = text[sum(map(len, top[: header.number])) :].removesuffix("\n")
    # In a single column a comma is a part of the text.
    separator = separator if width > 1 else "\2"
    try:
        columns, lines, short = _split(file, body, separator, width, header.number + 1, True)
    except _OpenQuoteError:
        if separator not in "\t\2":  # programs that write tabs seldom quote
            raise
        columns, lines, short = _split(file, body, separator, width, header.number + 1, False)
    if short:
        said.append(
            f"In {file}, these lines have fewer cells than there are headings, and the last "
            f"columns are read as empty: {some(map(str, short))}."
        )
    return Frame(file, header.cells, columns, lines, notes + said, separator)


def _split(
    file: Path, body: str, separator: str, width: int, first: int, quoted: bool
) -> tuple[list[pa.StringArray], Array, list[int]]:
    """The columns, each row's line, and the lines that were too short."""
    table, odd = _parse(file, f"{body}\n{_END}\n", separator, width, quoted)
    count = len(table) + len(odd)
    check_size(file, count - 1, width)
    regular = np.setdiff1d(np.arange(count), list(odd), assume_unique=True)
    breaks = np.zeros(count, np.int64)
    breaks[list(odd)] = [text.count("\n") for text in odd.values()]
    columns = [column.combine_chunks() for column in table.columns]
    inner = [pc.count_substring(cells, "\n").to_numpy() for cells in columns if '"' in body]
    breaks[regular] = sum(inner)
    lines = first + np.arange(count) + breaks.cumsum() - breaks
    opened = [
        regular[row]
        for n, own in enumerate(inner)
        for row in _swallowing(columns, n, own, separator)
    ]
    last = odd.pop(count - 1) if count - 1 in odd else columns[0][-1].as_py()
    for row in sorted([*opened, *[count - 1] * (last != _END)]):
        raise _open_quote(file, lines[row])
    rows = {row: _odd_row(file, lines[row], text, separator, width) for row, text in odd.items()}
    short = [int(lines[row]) for row, cells in rows.items() if 0 < len(cells) < width]
    places = np.concatenate([regular, list(rows)]).astype(np.int64)
    order = np.argsort(places)[: count - 1]

    def whole(place: int) -> pa.StringArray:
        more = [cells[place] if place < len(cells) else "" for cells in rows.values()]
        return pa.concat_arrays([columns[place], pa.array(more, pa.string())]).take(order)

    return list(map(whole, range(width))), lines[:-1], short


def _parse(
    file: Path, body: str, separator: str, width: int, quoted: bool
) -> tuple[pa.Table, dict[int, str]]:
    """The rows of that width, and the text of the others by their place among all."""
    odd: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if quoted else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException as error:
        raise InputError(f"{file} cannot be read as CSV. Is a quote not closed? {error}") from None
    return table, odd


def _odd_row(file: Path, line: int, text: str, separator: str, width: int) -> list[str]:
    """Nothing for a comment or a drawn line."""
    if not text.strip(_RULE + separator) or (text.startswith("#") and separator not in text):
        return []
    try:
        [cells] = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    except (csv.Error, ValueError):
        raise _open_quote(file, line) from None
    if "\n" in text and any(cells[width:] or [len(cells) < width]):
        raise _open_quote(file, line)
    if any(map(str.strip, cells[width:])):
        raise InputError(
            f"{file}, line {line}: more cells than headings. Put a cell that holds {separator!r} "
            "in double quotes."
        )
    return cells[:width]


def _swallowing(
    columns: Sequence[pa.StringArray], place: int, breaks: Array, separator: str
) -> list[int]:
    """The rows in which a cell of several lines goes on as a row would, from one stray quote."""
    rows = np.flatnonzero(breaks).tolist()
    if not rows:
        return []
    after = len(columns) - 1 - place
    known = set(pc.unique(columns[-1 if after else 0]).to_pylist()) - {""}

    def ends_a_row(cell: str) -> bool:
        first, second = (line.split(separator) for line in cell.split("\n")[:2])
        if after:
            return len(first) > after and first[-1] in known
        return len(second) > place > 0 and second[0] in known

    def holds_a_row(cell: str) -> bool:
        counts = [line.count(separator) for line in cell.split("\n")]
        return len(columns) > 3 and counts[0] == after and counts[-1] == place

    cells = columns[place].take(rows).to_pylist()
    return [r for r, cell in zip(rows, cells, strict=True) if ends_a_row(cell) or holds_a_row(cell)]


def _open_quote(file: Path, line: int) -> InputError:
    return _OpenQuoteError(f"{file}, line {line}: a double quote is not closed on its row.")


def _read_json_lines(file: Path, text: str, notes: list[str]) -> Frame:
    sheet = json_lines(file, text, notes)
    rows = dict(sheet.rows)
    columns = [pa.array(cells, pa.string()) for cells in zip(*rows.values(), strict=True)]
    return Frame(file, sheet.headings, columns, np.array(list(rows), np.int64), notes)
