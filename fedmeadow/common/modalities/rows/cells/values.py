"""A table's columns, read by the rules that their own cells show or that a model has stored."""

import json
from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.columns import Declared
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.errors import CellError
from fedmeadow.common.modalities.rows.cells.as_0_3 import NumberColumnAs03
from fedmeadow.common.modalities.rows.cells.codes import Codes, find_codes
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.cells.marks import marks_shown
from fedmeadow.common.modalities.rows.cells.number_column import NumberColumn, Rows
from fedmeadow.common.modalities.rows.cells.rules import CellRules, Decimal, one_decimal
from fedmeadow.common.modalities.rows.cells.units import is_money
from fedmeadow.common.names.spelling import column_key


class Values:
    """The columns of a table that may be a model's inputs."""

    def __init__(self, table: Joined, headings: list[str], data: Data) -> None:
        self.table = table
        self.headings = headings
        self.data = data
        self.caveats: list[str] = []  # they grow as columns are read
        self._stated = data.stated()
        self._inferred: dict[str, tuple[NumberColumn, Codes]] = {}
        self._shown: dict[Rows, Counter[str]] = {}

    def stated(self, heading: str) -> Declared:
        """Return all that the settings state about a column, which may be nothing."""
        key = column_key(heading)
        if key not in self._stated:
            self._stated[key] = Declared(name=heading)
        return self._stated[key]

    def cells(self, heading: str) -> Cells:
        """Return the cells of the column with this heading."""
        key = column_key(heading)
        if key not in self._cells:
            self._cells[key] = self._open(heading)
        return self._cells[key]

    def numbers(self, heading: str) -> Array:
        """Return a column's numbers by its own rules. A cell that is missing or wrong is NaN."""
        return self._infer(heading)[0].numbers

    def read(self, heading: str, rules: CellRules | None = None) -> Array:
        """Return a column's numbers by stored `rules`, or else its own, and refuse a wrong cell."""
        if rules is None:
            column, codes = self._infer(heading)
            self._check_inferred(column, codes)
        else:
            column = self._by(heading, rules)
        self._warn(*column.check())
        return column.numbers

    def rules(self, heading: str) -> CellRules:
        """Return the rules that a column of numbers shows, with the codes found as `missing`."""
        column = self._infer(heading)[0]
        return column.rules.model_copy(update={"decimal": self._decimal(column)})

    @cached_property
    def decimal(self) -> Decimal:
        """The decimal mark that most numbers in the table's text files show, or that is stated."""
        if self.data.decimal != "auto":
            return self.data.decimal
        shown = [self._shown_in(rows) for rows in self._text_files]
        return one_decimal(marks.most_common(1)[0][0] for marks in shown if marks)

    @cached_property
    def _cells(self) -> dict[str, Cells]:
        cells = list(map(self._open, filter(self._is_everywhere, self.headings)))
        Cells.match_together(cells)
        return {column_key(column.heading): column for column in cells}

    def _open(self, heading: str) -> Cells:
        starts = self.table.starts[1:-1].tolist()
        missing = self.stated(heading).missing
        return Cells(heading, self.table.column(heading), self.data, missing, starts)

    def _decimal(self, column: NumberColumn) -> Decimal:
        if column.stated.decimal != "auto":
            return column.stated.decimal
        if self.data.decimal != "auto":
            return self.data.decimal
        marks = column.marks_used
        if not marks:
            for rows in self._text_files:
                counts = column.cells.counts_in(slice(*rows))
                marks |= marks_shown(column.cells.numerals, counts).keys()
        return one_decimal(marks) if marks else self.decimal

    def _infer(self, heading: str) -> tuple[NumberColumn, Codes]:
        key = column_key(heading)
        if key not in self._inferred:
            cells = self.cells(heading)
            stated = self.stated(heading)
            rules = CellRules(
                unit=stated.unit or cells.unit,
                answers=cells.is_yes_no or stated.type == "yes-no",
                as_0_3=self.data.as_0_3,
            )
            column = self._by(heading, rules)
            codes = Codes([], []) if self.data.as_0_3 else _codes_of(column)
            if codes.missing:
                missing = tuple(f"{code:.10g}" for code in codes.missing)
                column = replace(column, rules=rules.model_copy(update={"missing": missing}))
            self._inferred[key] = (column, codes)
        return self._inferred[key]

    def _by(self, heading: str, rules: CellRules) -> NumberColumn:
        kind = NumberColumnAs03 if rules.as_0_3 else NumberColumn
        cells = self.cells(heading)
        return kind(cells, rules, self.stated(heading), self.table, self.data, self._shown_in)

    def _check_inferred(self, column: NumberColumn, codes: Codes) -> None:
        """Refuse what the column's own cells leave in doubt."""
        heading = column.cells.heading
        name = json.dumps(heading, ensure_ascii=False)
        unit = column.rules.unit
        if unit and not (column.stated.unit or is_money(unit) or self.data.as_0_3):
            bare = column.cells.without_unit[column.cells.codes] & ~column.gaps
            if bare.any():
                self._doubt(
                    f"{column.cell_at(bare)}, and its other cells are in {unit}. If that is too, "
                    f'add {{ name = {name}, unit = "{unit}" }} to data.columns.'
                )
        for code in codes.doubtful:
            self._doubt(
                f"{column.cell_at(column.numbers == code)}, as do many other rows. That may mean "
                f'"not known". Add {{ name = {name}, missing = [{code:.10g}] }} to '
                f"data.columns, or the same with real = [{code:.10g}] if it is a value."
            )

    def _doubt(self, text: str) -> None:
        if self.data.strict:
            raise CellError(text)
        self._warn(text)

    def _warn(self, *caveats: str) -> None:
        self.caveats += [caveat for caveat in caveats if caveat not in self.caveats]

    @cached_property
    def _text_files(self) -> list[Rows]:
        starts = self.table.starts.tolist()
        frames = enumerate(self.table.frames)
        return [(starts[place], starts[place + 1]) for place, frame in frames if frame.separator]

    def _shown_in(self, rows: Rows) -> Counter[str]:
        """Count the cells that show each mark in these rows, or else in the whole table."""
        if rows not in self._shown:
            shown = Counter[str]()
            for cells in map(self.cells, filter(self._is_everywhere, self.headings)):
                if cells.numerals.are_numbers[cells.known].all():
                    shown += marks_shown(cells.numerals, cells.counts_in(slice(*rows)))
            self._shown[rows] = shown
        whole = (0, len(self.table))
        return self._shown[rows] if self._shown[rows] or rows == whole else self._shown_in(whole)

    def _is_everywhere(self, heading: str) -> bool:
        """A column that is not used may be lacking in some of the files."""
        return all(column_key(heading) in frame.places for frame in self.table.frames)


def _codes_of(column: NumberColumn) -> Codes:
    """Find the codes, but for those that the settings state to be values."""
    stated = column.stated
    low, high = stated.range or (np.inf, -np.inf)
    found = find_codes(column.numbers[~np.isnan(column.numbers)])

    def unstated(codes: list[float]) -> list[float]:
        return [code for code in codes if code not in stated.real and not low <= code <= high]

    return Codes(unstated(found.missing), unstated(found.doubtful))
