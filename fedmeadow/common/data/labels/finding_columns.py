"""A table with a column for each finding."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.words import NO, YES
from fedmeadow.common.text import some

_PRESENT = re.compile("|".join((r"1([.,]0*)?", "x", *YES)), re.I)
_ABSENT = re.compile("|".join((r"0([.,]0*)?", *NO)), re.I)
_MINUS_ONE = re.compile(r"[-\N{MINUS SIGN}]1([.,]0*)?")


def is_digit_mark(cell: str) -> bool:
    """What shows by itself that a column holds a finding. Yes and no may answer anything."""
    return re.fullmatch(r"(-?1|0)([.,]0*)?|true|false", cell, re.I) is not None


def read_marks(
    columns: Mapping[str, Sequence[str]], uncertain: str, place: Callable[[int], str]
) -> tuple[Array, list[str]]:
    """A row of 0 and 1 for each row of the table, and notes. `place` names a row in an error."""
    held = {cell for cells in columns.values() for cell in cells}
    negative = set(filter(_MINUS_ONE.fullmatch, held))
    # Where nothing else says "absent", -1 does. Beside 0 or empty cells it means "uncertain".
    signed = all(_PRESENT.fullmatch(cell) for cell in held - negative)
    values = dict.fromkeys(["", *filter(_ABSENT.fullmatch, held)], False)
    values |= dict.fromkeys(filter(_PRESENT.fullmatch, held), True)
    if signed or uncertain != "refuse":
        values |= dict.fromkeys(negative, uncertain == "present" and not signed)
    for heading, cells in columns.items():
        for row in (row for row, cell in enumerate(cells) if cell not in values):
            advice = (
                'If that means "uncertain", set data.uncertain to "absent" or "present".'
                if cells[row] in negative
                else "A finding's column takes 1 and 0, yes and no, or true and false."
            )
            raise InputError(f"{place(row)}: '{heading}' holds {cells[row][:40]!r}. {advice}")
    gaps = [heading for heading, cells in columns.items() if "" in cells]
    notes = [f"An empty cell counts as absent in: {some(gaps)}."] * bool(gaps)
    if negative:
        notes.append(f"-1 counts as {'present' if values[min(negative)] else 'absent'}.")
    marks = [[values[cell] for cell in cells] for cells in columns.values()]
    return np.array(marks, np.uint8).T, notes
