"""A table's labels, sites, splits and groups, by row."""

import re

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import Joined, distinct
from fedmeadow.common.data.labels.finding_columns import read_marks
from fedmeadow.common.data.labels.several import Targets, read_targets
from fedmeadow.common.data.readers.image_table import cell_value
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.column_roles import TEST, TRAIN, usual_split
from fedmeadow.common.names.spelling import class_key, is_missing
from fedmeadow.common.names.words import NO, YES
from fedmeadow.common.text import some

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average|mittelwert):?", re.I)
_FEW_CLASSES = 20


def named_cells(table: Joined, heading: str, meaning: str, rows: Array, reading: Reading) -> Array:
    """The names in these rows, as objects. One that is missing is refused by its line."""
    cells, codes = distinct(table.column(heading).take(rows))
    firsts = rows[np.unique(codes, return_index=True)[1]]
    names = np.empty(len(cells), object)
    for code, cell in enumerate(cells.to_pylist()):
        origin = table.where(firsts[code])
        if meaning == "group" and is_missing(cell) and reading.column("group"):
            continue
        may_be_empty = meaning == "label" and reading.several and not cell
        names[code] = cell if may_be_empty else cell_value(origin, meaning, cell, reading)
        if meaning == "split" and not usual_split(cell):
            raise InputError(f"{origin}: no split '{cell}'. {suggest(cell, TRAIN + TEST)}")
    by_row: Array = names[codes]
    for place in np.flatnonzero(np.equal(names, np.array(None))[codes]):
        by_row[place] = f"(no group, {rows[place]})"
    return by_row


def read_labels(
    table: Joined, headings: list[str], splits: list[Array], reading: Reading
) -> Targets:
    """`splits` are the rows for training, test and validation."""
    rows = np.concatenate(splits)
    names = None
    notes = list[str]()
    if len(headings) > 1:
        columns = {heading: table.column(heading).take(rows).to_pylist() for heading in headings}
        marks, notes = read_marks(columns, reading.data.uncertain, lambda n: table.where(rows[n]))
        labels = marks.tolist()
        names = headings
    else:
        labels = named_cells(table, headings[0], "label", rows, reading).tolist()
        _check_are_classes(table, headings[0], labels, reading)
    train = len(splits[0])
    test = len(splits[0]) + len(splits[1])
    found = read_targets(
        table.name, [labels[:train], labels[train:test]], names, reading, labels[test:]
    )
    return Targets(found.classes, found.labels, notes + found.notes)


def _check_are_classes(table: Joined, heading: str, labels: list[str], reading: Reading) -> None:
    if reading.data.classes or reading.data.rename or reading.several:
        return
    kinds = set(map(class_key, set(labels)))
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", kind)) for kind in kinds)
    if len(kinds) > _FEW_CLASSES and (2 * fractions > len(kinds) or 2 * len(kinds) > len(labels)):
        raise InputError(
            f"The column '{heading}' of {table.name} has {len(kinds):,} different values in "
            f"{len(labels):,} rows, so it is no column of classes. FedMeadow classifies, and does "
            "no regression. Name another with data.label-column, or list them in data.classes."
        )
    for answer in (YES, NO):
        digit = str(int(answer is YES))
        same = sorted(kinds & {*answer, digit})
        if len(same) > 1 and kinds <= {*YES, *NO, "0", "1"}:
            raise InputError(
                f"The column '{heading}' of {table.name} writes one answer as {some(same)}. Write "
                "it in one way, or join them with data.rename."
            )


def check_no_totals(table: Joined) -> None:
    """A spreadsheet's last row may add up the others."""
    for frame in (frame for frame in table.frames if len(frame.columns) > 2):
        for row in range(max(len(frame) - 3, 0), len(frame)):
            column, cell = next((c, c[row].as_py()) for c in frame.columns if c[row].as_py())
            if _TOTAL.fullmatch(cell) and column.index(cell).as_py() == row > 0:
                raise InputError(f"{frame.where(row)}: '{cell}' is no example. Remove that row.")
