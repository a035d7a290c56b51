"""A sheet of an Excel workbook as a frame."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedmeadow.common.data.files.csv_rows import LINES_ABOVE_HEADINGS, Line
from fedmeadow.common.data.files.frame import Frame, check_size
from fedmeadow.common.data.files.headings import Wanted, read_headings
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.text import some

LARGEST_WORKBOOK = 128 << 20  # unpacked

_Rows = dict[int, dict[int, str]]  # the cells that hold something, by row and column, from 1


def read_excel(file: Path, wanted: Wanted) -> Frame:
    sheets = {title: rows for title, rows in _sheets(file) if rows}
    if not sheets:
        raise InputError(f"{file} is empty.")
    tops = {title: _top(file, rows) for title, rows in sheets.items()}
    fitting = [
        title for title, top in tops.items() if any(wanted.count_in(line.cells) for line in top)
    ]
    # A sheet that explains the columns names them too, but not in its first full row.
    headed = [t for t in fitting if wanted.count_in(max((o.cells for o in tops[t]), key=_filled))]
    if len(headed) > 1:
        raise InputError(
            f"{file} has a table in each of the sheets {some(headed)}. Save each as its own file."
        )
    title = (headed or fitting or list(sheets))[0]
    header, notes = read_headings(file, tops[title], wanted)
    if len(sheets) > 1:
        notes.append(f"Of the sheets of {file}, only '{title}' is read.")
    rows = {number: cells for number, cells in sheets[title].items() if number > header.number}
    columns = [
        pa.array([cells.get(place, "") for cells in rows.values()], pa.string())
        for place in range(1, len(header.cells) + 1)
    ]
    return Frame(file, header.cells, columns, np.array(list(rows), np.int64), notes)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _top(file: Path, rows: _Rows) -> list[Line]:
    width = max(max(cells) for cells in rows.values())
    check_size(file, len(rows), width)
    return [
        Line(number, "", [rows[number].get(place, "") for place in range(1, width + 1)])
        for number in list(rows)[:LINES_ABOVE_HEADINGS]
    ]


def _sheets(file: Path) -> Iterator[tuple[str, _Rows]]:
    """Those that are not hidden. A merged cell's value stands in each of its rows."""
    book = _open(file, values=False)
    values = None
    for sheet in (one for one in book.worksheets if one.sheet_state == "visible"):
        rows: _Rows = {}
        # Not `iter_rows`, which makes every cell up to the last one that has a format.
        for (number, place), cell in sorted(sheet._cells.items()):
            if cell.data_type == "f":
                values = values or _open(file, values=True)
                cell = values[sheet.title].cell(number, place)
                if cell.value is None and cell.data_type == "n":
                    raise InputError(
                        f"{file}, row {number}: the formula in {cell.coordinate} has no stored "
                        "result. Open the workbook in Excel, and save it again."
                    )
            text = _as_text(cell.value)
            if text:
                rows.setdefault(number, {})[place] = text
        for merged in sheet.merged_cells.ranges:
            text = rows.get(merged.min_row, {}).get(merged.min_col, "")
            if text:
                for number in rows.keys() & range(merged.min_row, merged.max_row + 1):
                    rows[number][merged.min_col] = text
        yield sheet.title, rows


def _open(file: Path, values: bool) -> Any:
    openpyxl = import_extra("openpyxl", "excel", f"The workbook {file}")
    try:
        with zipfile.ZipFile(file) as packed:
            size = sum(member.file_size for member in packed.infolist())
        if size <= LARGEST_WORKBOOK:
            with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
                return openpyxl.load_workbook(stream, data_only=values, keep_links=False)
    except Exception as error:
        raise InputError(
            f"{file} cannot be read as an Excel workbook. Is it damaged, or locked by a password? "
            + explain(error)
        ) from None
    raise InputError(
        f"{file} unpacks to more than the limit of {LARGEST_WORKBOOK >> 20} MiB. Save it as CSV."
    )


def _as_text(value: object) -> str:
    return "" if value is None else str(value).strip()
