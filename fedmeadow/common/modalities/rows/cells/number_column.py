"""One column, read as numbers by given rules."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.columns import Declared
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.errors import CellError
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.cells.marks import AmbiguousCells, UnsettledMarkError
from fedmeadow.common.modalities.rows.cells.rules import CellRules, numbers_among
from fedmeadow.common.modalities.rows.cells.units import factor_between
from fedmeadow.common.text import some

_LARGEST = 1e30  # float32 holds it, and float64 its square
Rows = tuple[int, int]  # the first, and the one after the last


@dataclass(frozen=True, eq=False)
class NumberColumn:
    """A column's numbers. Whatever is wrong with them shows only in `check`.

    Attributes:
        cells: Its cells.
        rules: How they are read.
        stated: What the settings state about it.
        table: The table that it is in.
        data: The settings.
        shown_in_table: Counts the cells in some rows of all columns that show each decimal mark.
    """

    cells: Cells
    rules: CellRules
    stated: Declared
    table: Joined
    data: Data
    shown_in_table: Callable[[Rows], Counter[str]]

    @cached_property
    def numbers(self) -> Array:
        """The number in each row, with NaN where there is none."""
        return np.where(self.gaps | self._strays, np.nan, self._converted)

    @cached_property
    def gaps(self) -> Array:
        """Which rows have a cell that means "not known"."""
        cells = self.cells
        is_gap = ~cells.known | cells.listed_in(self.rules.missing)
        return np.asarray(is_gap[cells.codes] | np.isin(self._written, self._codes()))

    @property
    def marks_used(self) -> set[str]:
        """The decimal marks by which ambiguous cells of text files were read."""
        marks = self._marks.items()
        return {mark for rows, mark in marks if isinstance(mark, str) and self._separator(rows)}

    def check(self) -> list[str]:
        """Raise CellError for a cell that cannot be read, or return caveats if that is allowed."""
        for mark in self._marks.values():
            if isinstance(mark, CellError):
                raise mark
        self._check_percentages()
        return [*self._on_strays(), *self._on_far_codes()]

    def cell_at(self, rows: Array) -> str:
        """Return the start of a sentence on the first cell among the rows of this mask."""
        row = int(rows.argmax())
        value = self.cells.values[int(self.cells.codes[row])].as_py()
        return f"{self.table.where(row)}: the column '{self.cells.heading}' holds {value[:40]!r}"

    # The decimal mark

    @cached_property
    def _written(self) -> Array:
        """Each row's number, in the unit that its cell has."""
        numerals = self.cells.numerals
        codes = self.cells.codes
        written: Array = numerals.values(".")[codes]
        for rows, mark in self._marks.items():
            if mark == ",":
                written[slice(*rows)] = numerals.values(",")[codes[slice(*rows)]]
        return written

    @cached_property
    def _marks(self) -> dict[Rows, str | CellError]:
        """The mark of each file that has ambiguous cells, or why that is in doubt."""
        numerals = self.cells.numerals
        marks: dict[Rows, str | CellError] = {}
        if not numerals.ambiguous.any():
            return marks
        for rows in self._files():
            counts = self.cells.counts_in(slice(*rows))
            if counts[numerals.ambiguous].any():
                in_table = partial(self.shown_in_table, rows)
                ambiguous = AmbiguousCells(numerals, counts, self._separator(rows), in_table)
                marks[rows] = self._settle(ambiguous, rows)
        return marks

    def _settle(self, ambiguous: AmbiguousCells, rows: Rows) -> str | CellError:
        if ambiguous.are_stored_numbers:
            return "."
        for stated in (self.stated.decimal, self.data.decimal):
            if stated != "auto":
                return stated
        try:
            return self._mark_of(ambiguous)
        except UnsettledMarkError as doubt:
            doubtful = self.cells.numerals.ambiguous[self.cells.codes]
            doubtful[: rows[0]] = False
            return CellError(
                f'{self.cell_at(doubtful)}, and {doubt}. Set data.decimal to "." or ",", whichever '
                "stands before the decimals, or state the column's decimal in data.columns."
            )

    def _mark_of(self, ambiguous: AmbiguousCells) -> str:
        if self.data.infers:
            return ambiguous.inferred_mark()
        return ambiguous.stored_mark(self.rules.decimal)

    def _files(self) -> list[Rows]:
        return list(pairwise(self.table.starts.tolist()))

    def _separator(self, rows: Rows) -> str:
        return self.table.place(rows[0])[0].separator

    # Units, answers and codes

    @cached_property
    def _converted(self) -> Array:
        cells = self.cells
        numbers = self._in_unit(self._written)
        if self._reads_answers():
            is_word = cells.yes_or_no[cells.codes]
            numbers[is_word] = cells.yes[cells.codes][is_word]
        return numbers

    def _in_unit(self, written: Array) -> Array:
        numerals = self.cells.numerals
        # Where the unit is not known, a percentage meets a declared range as it is written.
        unit = "%" if self.rules.unit is None else self.rules.unit or self.stated.unit
        factors = numerals.factors(unit)
        if self.stated.unit and self.rules.unit:
            factors[numerals.bare] = factor_between(self.stated.unit, self.rules.unit)
        return np.asarray(written * factors[self.cells.codes])

    def _reads_answers(self) -> bool:
        return self.rules.answers

    def _codes(self) -> list[float]:
        listed = numbers_among((*self.data.missing, *self.stated.missing, *self.rules.missing))
        return [*listed, *(code for code in self.rules.far_codes if code not in self.stated.real)]

    # Faults

    @cached_property
    def _strays(self) -> Array:
        is_number = np.abs(self._converted) < _LARGEST
        if self.stated.type == "yes-no":
            is_number = np.isin(self._converted, (0, 1))
        return np.asarray(~self.gaps & ~is_number)

    def _on_strays(self) -> Iterator[str]:
        if not self._strays.any():
            return
        cells = self.cells
        has_other_unit = self._strays & np.isnan(self._converted) & ~np.isnan(self._written)
        if has_other_unit.any() and self.rules.unit != "":
            raise CellError(f"{self.cell_at(has_other_unit)}, {self._on_unit()}")
        wanted = "neither yes nor no" if self.stated.type == "yes-no" else "no number"
        fault = f"{self.cell_at(self._strays)}, which is {wanted}."
        if self._strays.sum() > 1:
            words = cells.values.take(np.unique(cells.codes[self._strays])[:6]).to_pylist()
            shown = some(repr(word[:40]) for word in words)
            fault += f" {self._strays.sum():,} of its cells are none: {shown}."
        if not self.data.strict:
            yield f"{fault} That is read as missing."
            return
        cure = f"Or list '{cells.heading}' in data.category-columns or data.drop-columns."
        if has_other_unit.any():
            cure = "Or state in data.columns the unit of the numbers that name none."
        raise CellError(
            f"{fault} Give it a value in data.mapping, or list it in data.missing if it means that "
            f"the value is not known. {cure}"
        )

    def _on_unit(self) -> str:
        if self.rules.unit is None:
            return "and its unit is not settled. State the column's unit in data.columns."
        return f"which cannot be converted to {self.rules.unit}. Write it in that unit."

    def _check_percentages(self) -> None:
        """A spreadsheet stores 12 % as 0.12, and may export it so."""
        if self.rules.unit != "%" or self.stated.unit:
            return
        bare = self.cells.without_unit[self.cells.codes] & ~self.gaps
        if bare.any() and (np.abs(self._written[bare]) <= 1).all():
            raise CellError(
                f"{self.cell_at(bare)}, which may be a fraction, and the column is in percent. "
                'Write the sign, or state its unit = "%" in data.columns.'
            )

    def _on_far_codes(self) -> Iterator[str]:
        far = np.isin(self._written, self.rules.far_codes) & self.gaps
        if far.any():
            yield (
                f"In {self.table.name}, the column '{self.cells.heading}' holds a number such as "
                f"{self._written[far][0]:.10g}, far from its others. That is read as missing."
            )
