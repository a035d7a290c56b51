"""Numbers as release 0.3 read them, for its models and its runs.

It stored neither a unit nor a decimal mark, so each table must still show its own.
"""

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.cells.marks import AmbiguousCells
from fedmeadow.common.modalities.rows.cells.number_column import NumberColumn, Rows
from fedmeadow.common.modalities.rows.cells.units import is_money


def numbers_as_0_3(cells: Cells) -> Array:
    """Return which values are numbers. Those with a unit are only if the whole column shares it."""
    return cells.numerals.are_numbers if _shared_unit(cells) else cells.numerals.bare


def _shared_unit(cells: Cells) -> str:
    if len(cells.numerals.units) != 1:
        return ""
    [unit] = cells.numerals.units
    return unit if is_money(unit) or not cells.without_unit.any() else ""


class NumberColumnAs03(NumberColumn):
    """A column in which 12 % is 0.12, and any other unit is dropped."""

    def _files(self) -> list[Rows]:
        return [(0, len(self.table))]

    def _separator(self, rows: Rows) -> str:
        row = int(self.cells.numerals.ambiguous[self.cells.codes].argmax())
        return self.table.place(row)[0].separator

    def _mark_of(self, ambiguous: AmbiguousCells) -> str:
        return ambiguous.inferred_mark(weighs=not self.data.as_0_3)

    def _in_unit(self, written: Array) -> Array:
        divisor = 100 if _shared_unit(self.cells) == "%" else 1
        return np.where(numbers_as_0_3(self.cells)[self.cells.codes], written / divisor, np.nan)

    def _reads_answers(self) -> bool:
        return self.cells.is_yes_no

    def _codes(self) -> list[float]:
        return []
