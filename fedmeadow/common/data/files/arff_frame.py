"""An ARFF file, as Weka and OpenML write it, as a frame.

SciPy's reader takes neither texts nor letters beyond ASCII, and names no line in its errors.
"""

import re
from pathlib import Path

import numpy as np

from fedmeadow.common.data.files.frame import Frame, check_cells, string_columns
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.table_text import table_text
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"^[ \t]*@attribute\s+({_QUOTED}|[^\s{{]+)", re.IGNORECASE | re.MULTILINE)
_DATA = re.compile(r"^[ \t]*@data\b.*", re.IGNORECASE | re.MULTILINE)
_CELL = re.compile(rf"\s*+({_QUOTED}|[^,]*+)\s*+,")


def read_arff(file: Path, wanted: Wanted) -> Frame:
    """Return the rows below @data, with the attributes' names as their headings."""
    notices = Notices()
    text = table_text(file, wanted.encoding, notices)
    start = _DATA.search(text)
    headings = list(map(_unquoted, _ATTRIBUTE.findall(text, 0, start.start() if start else 0)))
    if not start or not headings:
        raise InputError(f"{file} is no ARFF file, which has @attribute lines and then @data.")
    first = text.count("\n", 0, start.end()) + 1
    numbered = enumerate(map(str.strip, text[start.end() :].split("\n")), first)
    lines = {number: line for number, line in numbered if line and not line.startswith("%")}
    check_cells(file, len(lines), len(headings))
    rows = [_cells(f"{file}, line {number}", line, len(headings)) for number, line in lines.items()]
    columns = string_columns(rows, len(headings))
    return Frame(file, headings, columns, np.array(list(lines), np.int64), notices)


def _cells(where: str, line: str, width: int) -> list[str]:
    if line.startswith("{"):
        raise InputError(f"{where}: sparse ARFF is not read. Save it as dense ARFF or as CSV.")
    cells = _CELL.findall(line + ",")
    if len(cells) < width or any(cells[width:]):
        raise InputError(f"{where}: {len(cells)} cells, and there are {width} attributes.")
    return ["" if cell == "?" else _unquoted(cell) for cell in cells[:width]]


def _unquoted(cell: str) -> str:
    if not cell.startswith(("'", '"')):
        return cell
    escapes = {"n": "\n", "r": "\r", "t": "\t"}
    return re.sub(r"\\(.)", lambda found: escapes.get(found[1], found[1]), cell[1:-1])
