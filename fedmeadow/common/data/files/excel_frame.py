"""A sheet of an Excel workbook as a frame."""

import re
import warnings
import zipfile
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmeadow.common.data.files.frame import Frame, check_cells, string_columns
from fedmeadow.common.data.files.headings import (
    LINES_ABOVE_HEADINGS,
    Line,
    NoHeadingsError,
    Wanted,
    read_headings,
)
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

LARGEST_WORKBOOK = 128 << 20  # unpacked
_PERCENT = re.compile(r"[0#] ?%")  # in a cell's format; a sign in quotes does not scale the number


def read_excel(file: Path, wanted: Wanted) -> Frame:
    """Return the one visible sheet that has the wanted headings, or else the first."""
    sheets = _sheets(file, wanted.as_0_3)
    if not sheets:
        raise NoHeadingsError(f"{file} is empty.")
    tops = {title: rows[:LINES_ABOVE_HEADINGS] for title, rows in sheets.items()}
    fitting = [title for title, top in tops.items() if any(map(wanted.names, top))]
    # A sheet that explains the columns names them too, but not in its first full row.
    headed = [
        title for title in fitting if wanted.names(max(tops[title], key=lambda row: row.filled))
    ]
    if len(headed) > 1:
        raise InputError(
            f"{file} has a table in each of the sheets {some(headed)}. Save each as its own file."
        )
    title = (headed or fitting or list(sheets))[0]
    notices = Notices()
    header = read_headings(file, tops[title], wanted, notices)
    if len(sheets) > 1:
        notices.note(f"Of the sheets of {file}, only '{title}' is read.")
    rows = [row for row in sheets[title] if row.number > header.number]
    columns = string_columns([row.cells for row in rows], len(header.cells))
    numbers = np.array([row.number for row in rows], np.int64)
    return Frame(file, header.cells, columns, numbers, notices)


def _sheets(file: Path, as_0_3: bool) -> dict[str, list[Line]]:
    """Return the filled rows of each visible sheet. A merged cell stands in each of its rows."""
    results = cache(partial(_open, file, results=True))
    sheets = {}
    for sheet in _open(file, results=False).worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows: dict[int, dict[int, str]] = {}
        # Not `iter_rows`, which makes every cell up to the last one that has a format.
        for (number, place), cell in sorted(sheet._cells.items()):
            if cell.data_type == "f":
                cell = results()[sheet.title].cell(number, place)
                if cell.value is None and cell.data_type == "n":
                    raise InputError(
                        f"{file}, row {number}: the formula in {cell.coordinate} has no stored "
                        "result. Open the workbook in Excel, and save it again."
                    )
            text = _as_text(cell, as_0_3)
            if text:
                rows.setdefault(number, {})[place] = text
        for merged in sheet.merged_cells.ranges:
            text = rows.get(merged.min_row, {}).get(merged.min_col, "")
            if text:
                for number in rows.keys() & range(merged.min_row, merged.max_row + 1):
                    rows[number][merged.min_col] = text
        if rows:
            width = max(map(max, rows.values()))
            check_cells(file, len(rows), width)
            sheets[sheet.title] = [
                Line(number, "", [cells.get(place, "") for place in range(1, width + 1)])
                for number, cells in rows.items()
            ]
    return sheets


def _as_text(cell: Any, as_0_3: bool) -> str:
    """Return a cell as text: a duration in seconds, as in Parquet, and a percentage as shown."""
    value = cell.value
    if isinstance(value, timedelta) and not as_0_3:
        value = value.total_seconds()
    elif type(value) in (int, float) and _PERCENT.search(cell.number_format) and not as_0_3:
        value = f"{100 * value:.15g}%"
    return "" if value is None else str(value).strip()


def _open(file: Path, results: bool) -> Any:
    """Return the workbook with its formulas, or with their stored `results`."""
    openpyxl = import_extra("openpyxl", "excel", f"The workbook {file}")
    try:
        with zipfile.ZipFile(file) as packed:
            size = sum(member.file_size for member in packed.infolist())
        if size <= LARGEST_WORKBOOK:
            with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
                return openpyxl.load_workbook(stream, data_only=results, keep_links=False)
    except Exception as error:
        raise InputError(
            f"{file} cannot be read as an Excel workbook. Is it damaged, or locked by a password? "
            + explain(error)
        ) from None
    raise InputError(
        f"{file} unpacks to more than the limit of {LARGEST_WORKBOOK >> 20} MiB. Save it as CSV."
    )
