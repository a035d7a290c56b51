"""Delimited text, such as CSV, as a frame.

Arrow splits the rows. It sets aside those of another width, which spreadsheets save often, and
these few go through Python's reader.
"""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import (
    Frame,
    as_mask,
    check_cells,
    check_size,
    string_columns,
    tidy_cell,
)
from fedmeadow.common.data.files.headings import LINES_ABOVE_HEADINGS, Line, Wanted, read_headings
from fedmeadow.common.data.files.separators import BLANK, single_blanks, split_lines
from fedmeadow.common.data.files.table_text import table_text
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import looks_like_id
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

DRAWING = "-=_|+:`~* \t"  # the characters of a line that is only drawn
_NO_SEPARATOR = "\2"  # in a single column, a comma is a part of the text
_END = "\1"  # a last row of ours, which a quote that is not closed swallows
_LONGEST_ROW = 1 << 24  # bytes
# One column in which every quote that begins a line ends one.
_WELL_QUOTED = re.compile(r'(?:(?:"(?:[^"]|"")*+" *|[^"\n].*|)\n)*+')


class RowError(InputError):
    """A row cannot be split into cells, below the row that was taken for the `headings`."""

    headings: Sequence[str] = ()


class OpenQuoteError(RowError):
    """A double quote takes in the rows that follow it."""

    @classmethod
    def at(cls, file: Path, line: int) -> "OpenQuoteError":
        """Return the error for the row that begins on this line."""
        return cls(f"{file}, line {line}: a double quote is not closed on its row.")


def read_lines(file: Path, wanted: Wanted) -> Frame:
    """Return each line that is not blank as one cell, whatever quotes or commas it holds."""
    notices = Notices()
    text = table_text(file, wanted.encoding, notices)
    check_size(file, text.count("\n"), 1)
    cells = pc.utf8_trim_whitespace(pc.split_pattern(pa.array([text]), "\n").flatten())
    lines = np.arange(1, len(cells) + 1)
    frame = Frame(file, [wanted.headings[0]], [cells], lines, notices, _NO_SEPARATOR)
    return frame.without(np.flatnonzero(as_mask(pc.equal(cells, ""))))


def read_csv(file: Path, wanted: Wanted) -> Frame:
    """Return the rows below the headings, which also show what separates the cells."""
    notices = Notices()
    text = table_text(file, wanted.encoding, notices)
    top = list(islice(io.StringIO(text[:_LONGEST_ROW]), LINES_ABOVE_HEADINGS))
    lines = split_lines(top, wanted)
    header = read_headings(file, lines, wanted, notices)
    if len(header.cells) > 1 and _has_row_names(header, lines, top):
        notices.note(f"The rows of {file} have one cell more than its headings: R's row names.")
        header = header._replace(cells=["", *header.cells])
    check_cells(file, 0, len(header.cells))
    if len(header.cells) == 1:
        header = header._replace(separator=_NO_SEPARATOR)
    body = text[sum(map(len, top[: header.number])) :].removesuffix("\n")
    if header.separator == BLANK:
        body = single_blanks(body)
    is_single = header.separator == _NO_SEPARATOR and not wanted.as_0_3
    quoted = not is_single or bool(_WELL_QUOTED.fullmatch(body + "\n"))
    try:
        try:
            return _read_rows(file, body, header, notices, quoted)
        except OpenQuoteError:
            if header.separator not in ("\t", _NO_SEPARATOR):  # those are seldom quoted
                raise
            return _read_rows(file, body, header, notices, quoted=False)
    except RowError as error:
        error.headings = header.cells
        raise


def _has_row_names(header: Line, lines: list[Line], top: list[str]) -> bool:
    """Say whether each row begins with a name that has no heading, as R's write.table has it."""
    below = [line for line in lines if line.number > header.number and line.filled]
    rows = [line.cells for line in below if line.separator == header.separator]
    if not rows or any(len(cells) != len(header.cells) + 1 or not cells[-1] for cells in rows):
        return False
    # Otherwise the cell too many may be the last, or the half of a number with a decimal comma.
    is_quoted = all(top[line.number - 1].startswith('"') for line in (header, below[0]))
    is_doubtful = looks_like_id(header.cells[0]) or header.separator == ","
    return (is_quoted or not is_doubtful) and len({cells[0] for cells in rows}) == len(rows)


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
    if short and header.separator == BLANK:  # nothing shows which of its cells is missing
        raise RowError(f"{file}, line {short[0]}: fewer cells than columns. Write NA for a gap.")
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
        if "straddl" in str(error):
            raise RowError(
                f"{file} has a row longer than the limit of {_LONGEST_ROW >> 20} MiB, or a double "
                "quote that is not closed."
            ) from None
        raise RowError(f"{file} cannot be read as CSV: {error}") from None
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
