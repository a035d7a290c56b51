"""One source of a table: its encoded rows, and what a client says of its own."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.modalities.rows.cells import Values
from fedmeadow.common.modalities.rows.source import RowSource
from fedmeadow.common.modalities.tables.checks.give_away import with_give_away
from fedmeadow.common.modalities.tables.checks.site_differences import unlike_training
from fedmeadow.common.modalities.tables.column_types import blank_summary
from fedmeadow.common.modalities.tables.floor import Floor
from fedmeadow.common.modalities.tables.patient_columns import PatientColumns
from fedmeadow.common.modalities.tables.spec import (
    LONGEST_NAME,
    ONE_EACH,
    UNKNOWN,
    Column,
    ColumnSummary,
    TableReport,
    TableSpec,
)
from fedmeadow.common.names.spelling import category_key
from fedmeadow.common.notices import Notices

_FEWEST_ROWS_OF_0_3 = 5


class TableSource(RowSource):
    """A source in which every column that has no other role is a feature."""

    kind = "table"
    form = TableReport()

    @classmethod
    def wanted(cls, spec: TableSpec, reading: Reading) -> Wanted:
        headings = tuple(column.name for column in spec.columns)
        return Wanted(headings, alone=len(headings) == 1)

    @classmethod
    def read_by(cls, spec: TableSpec, table: Joined, reading: Reading) -> list[str]:
        return [column.name for column in spec.columns if table.has(column.name)]

    @staticmethod
    def encode(values: Values, spec: TableSpec) -> Array:
        encoded = np.empty((len(values.table), len(spec.columns)), np.float32)
        for place, column in enumerate(spec.columns):
            encoded[:, place] = _encode_column(values, column)
        return encoded

    @staticmethod
    def note_unfamiliar(
        name: str, values: Values, inputs: Array, spec: TableSpec, notices: Notices
    ) -> None:
        notices.caveat(*values.caveats, *unlike_training(name, inputs, spec.columns))

    @cached_property
    def patient_columns(self) -> PatientColumns:
        """The columns that name patients."""
        return PatientColumns(self.values, self.roles, self._blanks)

    def blank_summaries(self, rows: Array, groups: Array) -> list[ColumnSummary]:
        """Say what each column holds, with no figure yet. `rows` are all of one site's."""
        patients = self.patient_columns
        blanks = []
        for heading, blank in self._blanks.items():
            if blank.holds != "identifiers" and patients.names_patients(heading):
                blank = ColumnSummary(name=blank.name, holds="patients")
            elif blank.holds in ("numbers", "categories"):
                is_words = blank.holds == "categories"
                if patients.tells_patients_apart(heading, rows, groups, is_words):
                    blank = blank.model_copy(update={"remarks": (*blank.remarks, ONE_EACH)})
            blanks.append(blank)
        return blanks

    def summarise(self, blanks: Sequence[ColumnSummary], rows: Array, floor: Floor) -> TableReport:
        """Return a client's report on its training `rows`."""
        columns = []
        for heading, blank in zip(self._blanks, blanks, strict=True):
            if blank.holds in ("numbers", "yes-no"):
                shown = floor.of_numbers(self.values.numbers(heading)[rows])
            elif blank.holds == "categories":
                names, places = self.values.cells(heading).categories
                is_named = ONE_EACH not in blank.remarks
                shown = floor.of_categories(names, places[rows], named=is_named)
            else:
                shown = floor.of_nothing()
            columns.append((blank, shown))
        return TableReport(columns=floor.report(columns))

    def summarise_as_0_3(self, rows: Array) -> TableReport:
        """Return the report as 0.3 made it, with a floor that counted rows and not patients.

        A simulation of that release did not store its encoding, so resuming one works it out
        again. No real site sends this.
        """
        return TableReport(columns=[self._as_0_3(heading, rows) for heading in self._blanks])

    def _as_0_3(self, heading: str, rows: Array) -> ColumnSummary:
        blank = self._blanks[heading]
        known = 0
        sums = None
        categories = {}
        if blank.holds in ("numbers", "yes-no"):
            numbers = self.values.numbers(heading)[rows]
            numbers = numbers[~np.isnan(numbers)]
            known = len(numbers)
            if known >= _FEWEST_ROWS_OF_0_3:
                sums = (math.fsum(numbers), math.fsum(np.square(numbers)))
        elif blank.holds == "categories":
            names, places = self.values.cells(heading).categories
            counts = np.bincount(places[rows] + 1, minlength=1)[1:]
            known = int(counts.sum())
            for place in np.flatnonzero(counts >= _FEWEST_ROWS_OF_0_3):
                categories[names[place][:LONGEST_NAME]] = int(counts[place])
        missing = len(rows) - known
        figures = {"known": known, "missing": missing, "sums": sums, "categories": categories}
        return blank.model_copy(update=figures)

    @cached_property
    def _blanks(self) -> dict[str, ColumnSummary]:
        index = self.as_found
        training = slice(index.train_count)
        rows = np.array(index.inputs[training], int)
        labels = index.targets[training].groupings()
        values = self.values
        return {
            name: with_give_away(blank_summary(values, name), values, name, rows, labels)
            for name in values.headings
        }


def _encode_column(values: Values, column: Column) -> Array | float:
    if not (values.data.strict or values.table.has(column.name)):
        values.caveats.append(
            f"{values.table.name} lacks '{column.name}', which counts as missing."
        )
        return np.nan
    if not column.categories:
        return values.numbers(column.name)
    codes = {category_key(name): code for code, name in enumerate(column.categories)}
    names, places = values.cells(column.name).categories
    found = [codes.get(category_key(name[:LONGEST_NAME]), UNKNOWN) for name in names]
    encoded: Array = np.array([*found, np.nan])[places]
    return encoded
