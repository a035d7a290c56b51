"""The one reader of CSV, Excel, Parquet and JSON Lines files, for manifests and tables alike."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.csv_frame import DRAWING, read_csv, table_text
from fedmeadow.common.data.files.excel_frame import read_excel
from fedmeadow.common.data.files.frame import (
    Frame,
    as_mask,
    check_cells,
    check_size,
    string_columns,
    tidy_cell,
)
from fedmeadow.common.data.files.headings import NoHeadingsError, Wanted
from fedmeadow.common.data.files.parquet_file import RANKED, ParquetFile
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

PARQUET = ".parquet"
EXCEL = (".xlsx", ".xlsm")
# Not + or a single -, which are the results of many tests.
_DRAWN_CELL = f"^([{DRAWING}]*[-=_:`~*]{{2}}[{DRAWING}]*)?$"


def read_frame(file: Path, wanted: Wanted) -> Frame:
    """Return a file's rows, with a heading of its own for every column.

    Args:
        file: A file of rows. Its ending gives the format, and an unknown one means CSV.
        wanted: How to know the row of headings, where titles may stand above it.

    Raises:
        InputError: If the file cannot be read, is past a limit, or has one heading twice.
    """
    return _named(read_cells(file, wanted))


def read_cells(file: Path, wanted: Wanted) -> Frame:
    """Return a file's rows, with its headings as they stand, even if empty or repeated.

    Cells lose their padding. Empty rows, repeated headings, comments and drawn lines are no rows.
    A process reads a file again only if it has changed.
    """
    try:
        status = file.stat()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    return _read(file, wanted, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def arrow_frame(file: Path, table: pa.Table, names: Mapping[str, list[str]]) -> Frame:
    """Return an Arrow table as `read_frame` would. `names` name the numbers of some columns."""
    return _named(_from_arrow(file, table, names))


@lru_cache(maxsize=4)
def _read(file: Path, wanted: Wanted, _stamp: tuple[int, ...]) -> Frame:
    suffix = file.suffix.lower()
    if suffix == PARQUET:
        return _read_parquet(file)
    if suffix == ".jsonl":
        return _tidied(_read_json_lines(file))
    read = read_excel if suffix in EXCEL else read_csv
    frame = _tidied(read(file, wanted))
    # Where one cell is a whole example, any line may be one.
    return frame if wanted.alone or len(frame.columns) < 2 else _without_remarks(frame)


def _read_parquet(file: Path) -> Frame:
    described = ParquetFile(file)
    headings = described.schema.names
    check_size(file, described.rows, len(headings))
    with described.opened() as reader:
        table = reader.read()
    return _from_arrow(file, table, {heading: described.names_in(heading) for heading in headings})


def _from_arrow(file: Path, table: pa.Table, names: Mapping[str, list[str]]) -> Frame:
    check_size(file, len(table), table.num_columns)
    columns = []
    for heading, column in zip(table.column_names, table.columns, strict=True):
        cells = _as_text(file, heading, column)
        if names.get(heading):
            numbers = pa.array(map(str, range(len(names[heading]))))
            cells = pc.coalesce(pa.array(names[heading]).take(pc.index_in(cells, numbers)), cells)
        columns.append(cells)
    lines = np.arange(1, len(table) + 1)
    ranked = RANKED in (table.schema.metadata or {})
    return _tidied(Frame(file, table.column_names, columns, lines, ranked_groups=ranked))


def _as_text(file: Path, heading: str, column: pa.ChunkedArray) -> pa.StringArray:
    """Return the cells as text. A number gets the shortest digits that read back the same."""
    try:
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
        return column.cast(pa.string()).combine_chunks()
    except pa.ArrowException:
        raise InputError(
            f"{file}: the column '{heading}' holds {column.type}, which is no number or text. "
            "Save the table without it."
        ) from None


def _read_json_lines(file: Path) -> Frame:
    # Arrow's reader would refuse "NA" among numbers, and take a text such as 2020-01-01 for a time.
    notices = Notices()
    records = {}
    for number, line in enumerate(table_text(file, notices).split("\n"), start=1):
        try:
            if line.strip():
                records[number] = dict(json.loads(line).items())
        except (AttributeError, RecursionError, ValueError):
            raise InputError(f"{file}, line {number}: not one JSON object.") from None
    if not records:
        raise NoHeadingsError(f"{file} is empty.")
    headings = list(dict.fromkeys(key for record in records.values() for key in record))
    check_cells(file, len(records), len(headings))
    rows = [[_json_cell(record.get(key)) for key in headings] for record in records.values()]
    lines = np.array(list(records), np.int64)
    return Frame(file, headings, string_columns(rows, len(headings)), lines, notices)


def _json_cell(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else tidy_cell(str(value))


def _tidied(frame: Frame) -> Frame:
    """Return the frame without padding, empty rows, and rows that repeat the headings."""
    frame = replace(frame, columns=list(map(_trimmed, frame.columns)))
    dropped = _rows_where(frame, lambda _, cells: pc.equal(cells, ""))
    if len(frame.columns) > 1:
        repeats = _rows_where(frame, lambda place, cells: pc.equal(cells, frame.headings[place]))
        dropped = np.union1d(dropped, repeats)
    return frame.without(dropped)


def _trimmed(cells: pa.StringArray) -> pa.StringArray:
    """Return cells without padding or Excel's ="...". A text keeps what is inside it."""
    cells = pc.utf8_trim(pc.utf8_trim_whitespace(cells.fill_null("")), "\u200b\ufeff ")
    if not pc.any(pc.ends_with(cells, '"')).as_py():
        return cells
    return pc.replace_substring_regex(cells, r'^=?"\s*([^"]*?)\s*"$', r"\1")


def _without_remarks(frame: Frame) -> Frame:
    """Return the frame without drawn lines, and without comments: a first cell with a # alone."""
    lone = _rows_where(frame, lambda place, cells: pc.or_(pc.equal(cells, ""), not place))
    cells = frame.columns[0].take(lone)
    is_marked = as_mask(pc.starts_with(cells, "#"))
    # Among texts that have no label, one may begin with a hashtag.
    are_texts = as_mask(pc.match_substring_regex(cells, r"^[^#].*\w \w"))
    comments = lone[:0] if are_texts.any() else lone[is_marked]
    drawn = _rows_where(frame, lambda _, cells: pc.match_substring_regex(cells, _DRAWN_CELL))
    remarks = np.union1d(comments, drawn)
    if len(remarks):
        frame.notices.note(
            f"In {frame.file}, these {frame.unit}s are skipped as comments or drawn lines: "
            f"{some(map(str, frame.lines[remarks]))}."
        )
    return frame.without(remarks)


def _rows_where(frame: Frame, test: Callable[[int, pa.StringArray], pa.BooleanArray]) -> Array:
    """Return the rows of which every cell passes the test, which gets a column and its place."""
    rows = np.arange(len(frame))
    for place, cells in enumerate(frame.columns):
        rows = rows[as_mask(test(place, cells.take(rows)))]
    return rows


def _named(frame: Frame) -> Frame:
    """Return the frame with a heading for each column that holds anything, and none twice."""
    columns: dict[str, pa.StringArray] = {}
    by_key: dict[str, str] = {}
    for place, (heading, cells) in enumerate(zip(frame.headings, frame.columns, strict=True)):
        if not heading and not pc.any(pc.not_equal(cells, "")).as_py():
            continue
        heading = heading or f"(column {place + 1})"
        key = column_key(heading)
        if key in by_key:
            raise InputError(f"{frame.file} has two columns '{by_key[key]}'. Rename one.")
        by_key[key] = heading
        columns[heading] = cells
    return replace(frame, headings=list(columns), columns=list(columns.values()))
