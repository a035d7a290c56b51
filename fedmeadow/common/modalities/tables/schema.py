"""A source's schema: what each column holds, and how its cells are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells.rules import CellRules, numbers_among
from fedmeadow.common.modalities.rows.cells.spellings import spelling_key
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.tables.as_0_3 import type_as_0_3
from fedmeadow.common.modalities.tables.column_types import remarks_on_numbers, type_of
from fedmeadow.common.modalities.tables.spec import LEFT_OUT, LONGEST_NAME, ColumnSummary
from fedmeadow.common.names.column_kinds import Holds, Remark
from fedmeadow.common.names.spelling import tidy_name


@dataclass(frozen=True)
class ColumnSchema:
    """One column, as the settings state it and all rows of its source show it.

    No floor protects it, so it stays where the rows are.
    """

    heading: str
    holds: Holds
    rules: CellRules
    remarks: tuple[Remark, ...] = ()

    @property
    def left_out(self) -> str:
        """Why a model does not read it, as the end of a sentence; or nothing."""
        return LEFT_OUT.get(self.holds, "")

    @property
    def blank(self) -> ColumnSummary:
        """Its summary, with nothing yet that any row has shown but its type."""
        name = tidy_name(self.heading)[:LONGEST_NAME]
        return ColumnSummary(name=name, holds=self.holds, remarks=self.remarks)


def infer_schema(values: Values, heading: str) -> ColumnSchema:
    """Return the schema of one column."""
    holds = (type_as_0_3 if values.data.as_0_3 else type_of)(values, heading)
    cells = values.cells(heading)
    remarks: list[Remark] = []
    if holds == "numbers" and not values.stated(heading).is_number:
        remarks += remarks_on_numbers(cells, values.numbers(heading))
    if holds == "categories":
        names = cells.categories[0]
        if len(set(map(spelling_key, names))) < len(names):
            remarks.append("spelling counts")
    rules = CellRules(answers=holds == "categories" and cells.is_yes_no)
    if holds in ("numbers", "yes-no"):
        rules = values.rules(heading)
    return ColumnSchema(heading, holds, rules, tuple(remarks))


class SharedRules:
    """What a site may say of how it reads its numbers: only what `fewest` patients' cells show.

    `patients` numbers the group of each of the site's `rows`.
    """

    def __init__(self, values: Values, rows: Array, patients: Array, fewest: int) -> None:
        self._values = values
        self._rows = rows
        self._patients = patients
        self._fewest = fewest
        marked = np.zeros(len(rows), bool)
        for heading in values.headings:
            marked |= self._marked(heading)
            if self._is_met(marked):
                break
        is_shown = values.data.decimal != "auto" or self._is_met(marked)
        self._decimal = values.decimal if is_shown else "auto"

    def of(self, column: ColumnSchema) -> dict[str, Any]:
        """Return the fields of the column's summary that say so."""
        if column.holds != "numbers":
            return {"answers": column.rules.answers, "decimal": self._decimal}
        stated = self._values.stated(column.heading)
        is_own = stated.decimal != "auto" or self._is_met(self._marked(column.heading))
        codes = {code: self._holding(column, code) for code in column.rules.missing}
        return {
            "unit": stated.unit or self._unit(column),
            "decimal": column.rules.decimal if is_own else self._decimal,
            "missing_codes": tuple(code for code, rows in codes.items() if self._is_met(rows)),
            "has_rare_codes": any(rows.any() and not self._is_met(rows) for rows in codes.values()),
        }

    def _unit(self, column: ColumnSchema) -> str | None:
        cells = self._values.cells(column.heading)
        unit = column.rules.unit
        named = cells.numerals.are_numbers & ~cells.numerals.bare if unit else cells.without_unit
        return unit if self._is_met(named[cells.codes[self._rows]]) else None

    def _holding(self, column: ColumnSchema, code: str) -> Array:
        cells = self._values.cells(column.heading)
        return np.isin(cells.numerals.values("."), numbers_among([code]))[cells.codes[self._rows]]

    def _marked(self, heading: str) -> Array:
        """Return which rows have a number with a point or a comma."""
        cells = self._values.cells(heading)
        numerals = cells.numerals
        marked = numerals.ambiguous | numerals.shows["."] | numerals.shows[","]
        return np.asarray(marked[cells.codes[self._rows]])

    def _is_met(self, rows: Array) -> bool:
        patients = self._patients[rows]
        first = patients[: 4 * self._fewest].tolist()  # usually these are enough
        return len(set(first)) >= self._fewest or len(np.unique(patients)) >= self._fewest
