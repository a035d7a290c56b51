"""The one reader of files of rows in every format, for manifests, tables and texts alike."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files import formats
from fedmeadow.common.data.files.arff_frame import read_arff
from fedmeadow.common.data.files.arrow_columns import from_arrow, read_parquet
from fedmeadow.common.data.files.csv_frame import DRAWING, read_csv, read_lines
from fedmeadow.common.data.files.excel_frame import read_excel
from fedmeadow.common.data.files.frame import Frame, as_mask
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.json_frame import read_json
from fedmeadow.common.data.files.statistics_frame import read_statistics
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

# The formats that say for themselves where their headings and rows are.
_STRUCTURED = {
    formats.PARQUET: read_parquet,
    formats.ARFF: read_arff,
    **dict.fromkeys((formats.JSON, *formats.JSON_LINES), read_json),
    **dict.fromkeys(formats.STATISTICS, read_statistics),
}
# Not + or a single -, which are the results of many tests.
_DRAWN_CELL = f"^([{DRAWING}]*[-=_:`~*]{{2}}[{DRAWING}]*)?$"


def read_frame(file: Path, wanted: Wanted) -> Frame:
    """Return a file's rows, with a heading of its own for every column.

    Args:
        file: A file of rows. Its ending gives the format, and an unknown one means CSV.
        wanted: How to know the row of headings, where titles may stand above it.

    Raises:
        InputError: If the file cannot be read, or is past a limit.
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


def arrow_frame(
    file: Path, table: pa.Table, names: Mapping[str, list[str]], as_0_3: bool = False
) -> Frame:
    """Return an Arrow table as `read_frame` would. `names` name the numbers of some columns."""
    return _named(_tidied(from_arrow(file, table, names, as_0_3)))


@lru_cache(maxsize=4)
def _read(file: Path, wanted: Wanted, _stamp: tuple[int, ...]) -> Frame:
    ending = formats.ending(file)
    if ending in _STRUCTURED:
        return _tidied(_STRUCTURED[ending](file, wanted))
    if wanted.by_line and ending == ".txt" and not wanted.as_0_3:
        return read_lines(file, wanted)
    read = read_excel if ending in formats.EXCEL else read_csv
    frame = _tidied(read(file, wanted))
    # Where one cell is a whole example, any line may be one.
    return frame if wanted.alone or len(frame.columns) < 2 else _without_remarks(frame)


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
    taken = set(map(column_key, frame.headings))
    counts = Counter[str]()
    repeated = []
    for place, (heading, cells) in enumerate(zip(frame.headings, frame.columns, strict=True)):
        if not heading and not pc.any(pc.not_equal(cells, "")).as_py():
            continue
        name = heading or f"(column {place + 1})"
        key = column_key(name)
        counts[key] += 1
        if counts[key] > 1:
            while column_key(f"{name} ({counts[key]})") in taken:
                counts[key] += 1
            name = f"{name} ({counts[key]})"
            repeated.append(f"'{name}'")
        columns[name] = cells
    notices = Notices(frame.notices)
    if repeated:
        notices.note(f"{frame.file} repeats a heading. The later columns are {some(repeated)}.")
    return replace(frame, headings=list(columns), columns=list(columns.values()), notices=notices)
