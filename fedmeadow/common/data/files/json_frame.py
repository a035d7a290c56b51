"""JSON as a frame: a record a line, a list of records, or the users of LEAF.

Arrow's reader would refuse "NA" among numbers, and take a text such as 2020-01-01 for a time.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedmeadow.common.data.files.formats import JSON, ending
from fedmeadow.common.data.files.frame import Frame, check_cells, check_size, tidy_cell
from fedmeadow.common.data.files.headings import NoHeadingsError, Wanted
from fedmeadow.common.data.files.table_text import table_text
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices

Records = Mapping[int, Mapping[str, object]]  # by their line, or by their place from 1


def read_json(file: Path, wanted: Wanted) -> Frame:
    """Return a row for each record. Many a .json file holds JSON Lines."""
    notices = Notices()
    text = table_text(file, wanted.encoding, notices)
    if not text.strip():
        raise NoHeadingsError(f"{file} is empty.")
    if ending(file) != JSON or re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text):
        return _frame(file, _line_records(file, text), notices)
    try:
        document = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{file} is not JSON: {error}.") from None
    if isinstance(document, dict) and "user_data" in document:
        return _leaf_frame(file, document["user_data"], notices)
    return _frame(file, dict(enumerate(_listed_records(file, document), start=1)), notices)


def _line_records(file: Path, text: str) -> Records:
    records = {}
    keys = set[str]()
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            records[number] = json.loads(line)
            keys.update(records[number].keys())
        except (AttributeError, RecursionError, ValueError):
            raise InputError(f"{file}, line {number}: not one JSON object.") from None
        check_cells(file, len(records), len(keys))
    return records


def _listed_records(file: Path, document: object) -> list[dict[str, object]]:
    """Return the list of records, which may stand under a key such as "data"."""
    values = list(document.values()) if isinstance(document, dict) else [document]
    lists = [value for value in values if isinstance(value, list) and value]
    lists = [listed for listed in lists if all(isinstance(entry, dict) for entry in listed)]
    if len(lists) != 1:
        raise InputError(
            f'{file} is not one list of records, such as [{{"age": 50, "label": "ill"}}], nor a '
            'file of LEAF. pandas writes such a list with to_json(orient="records").'
        )
    return lists[0]


def _frame(file: Path, records: Records, notices: Notices) -> Frame:
    headings = list(dict.fromkeys(key for record in records.values() for key in record))
    check_cells(file, len(records), len(headings))
    columns = [_column(file, [record.get(key) for record in records.values()]) for key in headings]
    return Frame(file, headings, columns, np.array(list(records), np.int64), notices)


def _leaf_frame(file: Path, users: Any, notices: Notices) -> Frame:
    """Return a row for each example, with its user as the site, and a column for each part of x."""
    try:
        examples = [
            [user, *(x if isinstance(x, list) else [x]), y]
            for user, held in users.items()
            for x, y in zip(held["x"], held["y"], strict=True)
        ]
        check_size(file, len(examples), len(examples[0]))
        values = list(zip(*examples, strict=True))
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        values = []
    if len(values) < 3 or any(isinstance(column[0], list | dict) for column in values):
        raise InputError(
            f"{file} is a file of LEAF, but not one that is read. Each user needs as many x as y, "
            "each x must be a text or a flat list of one length, and each y one label."
        )
    inputs = [f"x{number}" for number in range(1, len(values) - 1)]
    if isinstance(values[-2][0], str):  # in Sent140, a tweet comes after its id, date and author
        inputs[-1] = "text"
    columns = [_column(file, column) for column in values]
    lines = np.arange(1, len(examples) + 1)
    return Frame(file, ["site", *inputs, "label"], columns, lines, notices)


def _column(file: Path, values: Sequence[object]) -> pa.StringArray:
    try:
        return pa.array(map(_cell, values), pa.string())
    except UnicodeEncodeError as error:
        raise InputError(
            f"{file} holds {error.object[error.start]!a}, which is half of a character. Was a "
            "text cut off? Remove it."
        ) from None


def _cell(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    if isinstance(value, str):
        return tidy_cell(value)
    return "" if value is None else str(value)
