"""A CSV file as a frame.

Arrow splits the rows. It sets aside those of another width, which spreadsheets save often, and
these few go through Python's reader.
"""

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
from fedmeadow.common.data.files.frame import Frame, check_cells, string_columns, tidy_cell
from fedmeadow.common.data.files.headings import LINES_ABOVE_HEADINGS, Line, Wanted, read_headings
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some
from fedmeadow.common.text_file import read_text_file

LARGEST_TABLE = 256 << 20
DRAWING = "-=_|+:`~* \t"  # the characters of a line that is only drawn
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\2"  # in a single column, a comma is a part of the text
_END = "\1"  # a last row of ours, which a quote that is not closed swallows
_LONGEST_ROW = 1 << 24  # bytes


class RowError(InputError):
    """A row cannot be split into cells, below the row that was taken for the `headings`."""

    headings: Sequence[str] = ()


class OpenQuoteError(RowError):
    """A double quote takes in the rows that follow it."""

    @classmethod
    def at(cls, file: Path, line: int) -> "OpenQuoteError":
        """Return the error for the row that begins on this line."""
        return cls(f"{file}, line {line}: a double quote is not closed on its row.")


def table_text(file: Path, notices: Notices) -> str:
    """Return the text of a file of rows, without the marks that old programs pad or end it with."""
    return read_text_file(file, notices, LARGEST_TABLE).replace("\0", "").rstrip("\x1a")


def read_csv(file: Path, wanted: Wanted) -> Frame:
    """Return the rows below the headings, which also show what separates the cells."""
    notices = Notices()
    text = table_text(file, notices)
    top = list(islice(io.StringIO(text[:_LONGEST_ROW]), LINES_ABOVE_HEADINGS))
    header = read_headings(file, _split_every_way(file, top), wanted, notices)
    check_cells(file, 0, len(header.cells))
    if len(header.cells) == 1:
        header = header._replace(separator=_NO_SEPARATOR)
    body = text[sum(map(len, top[: header.number])) :].removesuffix("\n")
    try:
        try:
            return _read_rows(file, body, header, notices, quoted=True)
        except OpenQuoteError:
            if header.separator not in ("\t", _NO_SEPARATOR):  # those are seldom quoted
                raise
            return _read_rows(file, body, header, notices, quoted=False)
    except RowError as error:
        error.headings = header.cells
        raise


def _split_every_way(file: Path, lines: list[str]) -> list[Line]:
    try:
        return [
            Line(number, separator, list(map(tidy_cell, cells)))
            for number, line in enumerate(lines, start=1)
            for separator in _SEPARATORS
            for cells in csv.reader([line.lstrip("# ")], delimiter=separator)
        ]
    except csv.Error:
        raise InputError(f"{file} is not a CSV file.") from None


def _read_rows(file: Path, body: str, header: Line, notices: Notices, quoted: bool) -> Frame:
    width = len(header.cells)
    columns, odd = _parse(file, f"{body}\n{_END}\n", header, quoted)
    count = len(columns[0]) + len(odd)
    check_cells(file, count - 1, width)
    regular = np.delete(np.arange(count), list(odd))

    # A quoted cell may hold line breaks, which move the lines of all later rows.
    breaks = np.zeros(count, np.int64)
    breaks[list(odd)] = [text.count("\n") for text in odd.values()]
    unclosed = []
    if '"' in body:
        for place, cells in enumerate(columns):
            in_cells = pc.count_substring(cells, "\n").to_numpy()
            breaks[regular] += in_cells
            swallowing = _swallowing(columns, place, np.flatnonzero(in_cells), header.separator)
            unclosed += regular[swallowing].tolist()
    lines = header.number + 1 + np.arange(count) + breaks.cumsum() - breaks
    last = odd.pop(count - 1) if count - 1 in odd else columns[0][-1].as_py()
    if last != _END:
        unclosed.append(count - 1)
    if unclosed:
        raise OpenQuoteError.at(file, lines[min(unclosed)])

    mended = {row: _odd_row(file, lines[row], text, header) for row, text in odd.items()}
    order = np.argsort(np.append(regular, list(mended)))[: count - 1]
    parts = zip(columns, string_columns(list(mended.values()), width), strict=True)
    columns = [pa.concat_arrays(list(part)).take(order) for part in parts]
    short = [str(lines[row]) for row, cells in mended.items() if 0 < len(cells) < width]
    if short:
        notices.note(
            f"In {file}, these lines have fewer cells than there are headings, and the last "
            f"columns are read as empty: {some(short)}."
        )
    return Frame(file, header.cells, columns, lines[:-1], notices, header.separator)


def _parse(
    file: Path, body: str, header: Line, quoted: bool
) -> tuple[list[pa.StringArray], dict[int, str]]:
    """Return the rows of the header's width as columns, and the others' text by their place."""
    odd: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(len(header.cells))))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=_LONGEST_ROW, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                quote_char='"' if quoted else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException as error:
        raise RowError(f"{file} cannot be read as CSV. Is a quote not closed? {error}") from None
    return [column.combine_chunks() for column in table.columns], odd


def _odd_row(file: Path, line: int, text: str, header: Line) -> list[str]:
    """Return the cells of a row of another width, or none for a comment or a drawn line."""
    separator = header.separator
    width = len(header.cells)
    is_comment = text.startswith("#") and separator not in text.rstrip(separator)
    if is_comment or not text.strip(DRAWING + separator):
        return []
    try:
        [cells] = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    except (csv.Error, ValueError):
        raise OpenQuoteError.at(file, line) from None
    if "\n" in text and (len(cells) < width or any(cells[width:])):
        raise OpenQuoteError.at(file, line)
    if any(map(tidy_cell, cells[width:])):
        raise RowError(
            f"{file}, line {line}: more cells than headings. Put a cell that holds {separator!r} "
            "in double quotes."
        )
    return cells[:width]


def _swallowing(
    columns: Sequence[pa.StringArray], place: int, rows: Array, separator: str
) -> list[int]:
    """Return those of `rows` whose cell of several lines lies between two stray quotes.

    Such a cell goes on as a row would: its first line ends like the other rows, or its second
    begins like them, or it has just the separators that the rest of a row needs.
    """
    if not len(rows):
        return []
    after = len(columns) - 1 - place
    known = set(pc.unique(columns[-1 if after else 0]).to_pylist()) - {""}
    found = []
    for row, cell in zip(rows, columns[place].take(rows).to_pylist(), strict=True):
        lines = [line.split(separator) for line in cell.split("\n")]
        if after:
            goes_on = len(lines[0]) > after and lines[0][-1] in known
        else:
            goes_on = len(lines[1]) > place > 0 and lines[1][0] in known
        fits = len(columns) > 3 and len(lines[0]) == after + 1 and len(lines[-1]) == place + 1
        if goes_on or fits:
            found.append(int(row))
    return found
