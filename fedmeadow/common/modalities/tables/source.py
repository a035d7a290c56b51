"""One source of a table: its encoded rows, and what a client says of its own."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.cells.spellings import CategoryFinder
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.rows.source import RowSource
from fedmeadow.common.modalities.tables.as_0_3 import summary_as_0_3
from fedmeadow.common.modalities.tables.checks.label_tests import LabelTests, is_measurement
from fedmeadow.common.modalities.tables.checks.new_rows import check_new_rows
from fedmeadow.common.modalities.tables.floor import Floor
from fedmeadow.common.modalities.tables.patient_columns import PatientColumns
from fedmeadow.common.modalities.tables.schema import ColumnSchema, SharedRules, infer_schema
from fedmeadow.common.modalities.tables.spec import (
    LONGEST_NAME,
    ONE_EACH,
    UNKNOWN,
    Column,
    ColumnSummary,
    TableReport,
    TableSpec,
)
from fedmeadow.common.names.spelling import column_key, tidy_name
from fedmeadow.common.notices import Notices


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
        notices.caveat(*values.caveats)
        check_new_rows(values, np.arange(len(inputs)), inputs, spec.columns, notices)

    @cached_property
    def schema(self) -> dict[str, ColumnSchema]:
        """By heading, what each column holds and how this source's own cells are read."""
        return {heading: infer_schema(self.values, heading) for heading in self.values.headings}

    @cached_property
    def patient_columns(self) -> PatientColumns:
        """The columns that name patients."""
        return PatientColumns(self.values, self.roles, self.as_found, self._blanks)

    def blank_summaries(self, rows: Array, groups: Array, fewest: int) -> dict[str, ColumnSummary]:
        """Say by heading what each column holds, with no figure yet. `rows` are one site's."""
        patients = self.patient_columns
        shared = SharedRules(self.values, rows, groups, fewest)
        blanks = {}
        for heading, blank in self.held_against_labels(self._reported, rows).items():
            if blank.holds != "identifiers" and patients.names_patients(heading):
                blanks[heading] = ColumnSummary(name=blank.name, holds="patients")
                continue
            if blank.holds in ("numbers", "yes-no"):
                self.values.read(heading)  # a wrong cell is refused before any figure is sent
            if blank.holds in ("numbers", "categories"):
                is_words = blank.holds == "categories"
                if patients.tells_patients_apart(heading, rows, groups, is_words):
                    blank = blank.model_copy(update={"remarks": (*blank.remarks, ONE_EACH)})
            blanks[heading] = blank.model_copy(update=shared.of(self.schema[heading]))
        return blanks

    def held_against_labels(self, headings: list[str], rows: Array) -> dict[str, ColumnSummary]:
        """Return blank summaries, with what one site's `rows` or all rows show against the labels.

        Only a site's own rows show what only that site fills in once the outcome is known.
        """
        at_site = self._label_tests(rows) if len(rows) < len(self.as_found.rows()) else None
        blanks = {}
        for heading in headings:
            blank = self._blanks[heading]
            found = self._all_label_tests.remarks(heading, blank)
            if at_site:
                found = found | at_site.remarks(heading, blank)
            blanks[heading] = blank.model_copy(update={"remarks": (*blank.remarks, *sorted(found))})
        return blanks

    def summarise(
        self, blanks: Mapping[str, ColumnSummary], rows: Array, floor: Floor
    ) -> TableReport:
        """Return a client's report on its training `rows`."""
        columns = []
        for heading, blank in blanks.items():
            if blank.holds in ("numbers", "yes-no"):
                shown = floor.of_numbers(self.values.numbers(heading)[rows])
            elif blank.holds == "categories":
                names, places = self.values.cells(heading).categories
                is_stated = bool(self.values.stated(heading).categories)  # so none need be sent
                is_named = not is_stated and ONE_EACH not in blank.remarks
                shown = floor.of_categories(names, places[rows], named=is_named)
            else:
                shown = floor.of_nothing()
            columns.append((blank, shown))
        return TableReport(columns=floor.report(columns), target=self._target(rows, floor))

    def _target(self, rows: Array, floor: Floor) -> ColumnSummary | None:
        """Summarise a measured target as a column, so that the sites' units can be compared."""
        index = self.as_found
        if not is_measurement(index.targets):
            return None
        by_row = np.full(len(self.values.table), np.nan)
        by_row[index.inputs] = index.targets.values
        blank = ColumnSummary(name=tidy_name(self.roles.labels[0])[:LONGEST_NAME], holds="numbers")
        [summary] = floor.report([(blank, floor.of_numbers(by_row[rows]))])
        return summary.model_copy(update={"codes": {}})

    def summarise_as_0_3(self, rows: Array) -> TableReport:
        """Return the report as that release made it."""
        blanks = self._blanks.items()
        return TableReport(columns=[summary_as_0_3(self.values, *blank, rows) for blank in blanks])

    @cached_property
    def _reported(self) -> list[str]:
        """The headings of the columns that the model may come to read."""
        data = self.values.data
        listed = {column_key(column.name) for column in data.listed_columns}
        if data.only_listed and listed:
            return [heading for heading in self.schema if column_key(heading) in listed]
        return list(self.schema)

    @cached_property
    def _blanks(self) -> dict[str, ColumnSummary]:
        return {heading: column.blank for heading, column in self.schema.items()}

    @cached_property
    def _all_label_tests(self) -> LabelTests:
        return self._label_tests(np.arange(len(self.values.table)))

    def _label_tests(self, rows: Array) -> LabelTests:
        """Return the tests on those of the rows that are in no test or validation split."""
        index = self.as_found
        training = np.array(index.inputs[: index.train_count], int)
        places = np.flatnonzero(np.isin(training, rows))
        heading = " ".join(self.roles.labels)
        groups = np.array(index.groups, int)[places]
        return LabelTests(self.values, training[places], index.targets[places], groups, heading)


def category_places(cells: Cells, column: Column) -> Array:
    """Return each distinct cell's place among the column's categories, `UNKNOWN`, or NaN."""
    finder = CategoryFinder(column.categories, column.answers, column.as_0_3)
    found = (finder.place_of(spelling[:LONGEST_NAME]) for spelling in cells.spellings)
    places = np.array([UNKNOWN if place is None else place for place in found], float)
    return np.where(cells.missing | cells.listed_in(column.missing), np.nan, places)


def _encode_column(values: Values, column: Column) -> Array | float:
    if not (values.data.strict or values.table.has(column.name)):
        values.caveats.append(
            f"{values.table.name} lacks '{column.name}', which counts as missing."
        )
        return np.nan
    if not column.categories:
        return values.read(column.name, column)
    cells = values.cells(column.name)
    return np.asarray(category_places(cells, column)[cells.codes])
