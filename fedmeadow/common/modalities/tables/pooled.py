"""The tables of a pool: the checks on their columns, and the clients' reports on them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import ExperimentError, InputError
from fedmeadow.common.modalities.rows.cells import Values
from fedmeadow.common.modalities.rows.modality import PooledRows
from fedmeadow.common.modalities.tables.checks.site_differences import (
    unlike_declared,
    unlike_training,
)
from fedmeadow.common.modalities.tables.floor import Floor
from fedmeadow.common.modalities.tables.source import TableSource
from fedmeadow.common.modalities.tables.spec import Column, TableReport, TableSpec
from fedmeadow.common.names.column_kinds import names_a_person
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some


class PooledTables(PooledRows[TableSpec]):
    """The rows of all tables of a pool."""

    def check_groups(self, strict: bool, notices: Notices) -> None:
        for portion in self.portions:
            columns = portion.stored.source.patient_columns
            groups = self.groups[portion.start : portion.stop]
            doubts = columns.doubts(portion.stored.rows, groups)
            if doubts and strict:
                raise InputError(doubts[0])
            notices.caveat(*doubts)
            notices.note(*columns.notes(portion.stored.rows, groups))

    def check_agreed(self, data: Data, notices: Notices) -> None:
        for portion in self.portions:
            self._check_are_features(portion.stored.source.values)
            if not data.as_0_3:
                self._check_names_no_patient(portion.stored.source)
        self._encode(notices)
        if data.columns:
            self._check_declared(data, data.strict and not data.as_0_3, notices)

    def note_unfamiliar(self, rows: Array, notices: Notices) -> None:
        self._encode(notices)
        notices.caveat(*unlike_training("this data", self.read(rows), self.spec.columns))

    def client_reports(
        self, clients: dict[str, Array], experiment: Experiment
    ) -> dict[str, TableReport]:
        """A client that has rows of several sources makes a report on each."""
        named = {}
        for client, reports in self._reports(clients, experiment, FLOOR).items():
            for number, report in enumerate(reports, start=1):
                named[f"{client} (source {number})" if len(reports) > 1 else client] = report
        return named

    def site_report(self, rows: Array, experiment: Experiment, fewest: int) -> TableReport:
        reports = self._reports({"": rows}, experiment, max(fewest, FLOOR))[""]
        # A server that has not asked for a table is told nothing of the columns.
        return reports[0] if reports and experiment.data.kind == "table" else TableReport()

    def cells(self, values: Values, rows: Array) -> dict[str, pa.Array]:
        for column in self.spec.columns:
            if column_key(column.name) in ("label", "site", "split"):
                raise InputError(
                    f"A site would not take the column '{column.name}' for a feature. Rename it."
                )
        return {column.name: _cells(values, column, rows) for column in self.spec.columns}

    def reading_written(self, data: Data, classes: Sequence[str]) -> Data:
        return data.changed(
            classes=list(classes),
            category_columns=[column.name for column in self.spec.columns if column.categories],
            number_columns=[column.name for column in self.spec.columns if not column.categories],
        )

    def _reports(
        self, clients: dict[str, Array], experiment: Experiment, fewest: int
    ) -> dict[str, list[TableReport]]:
        """Return what each client says of its rows, for each source that it has rows of."""
        reports: dict[str, list[TableReport]] = {client: [] for client in clients}
        if experiment.data.columns or experiment.privacy.hides_clients:
            return reports
        for portion in self.portions:
            source: TableSource = portion.stored.source
            source_rows = portion.stored.rows
            groups = self.groups[portion.start : portion.stop]
            site_numbers = self.site_numbers[portion.start : portion.stop]
            # A simulated site judges its columns by its own rows, as the real one would.
            blanks = {}
            for number in np.unique(site_numbers):
                at_site = site_numbers == number
                blanks[number] = source.blank_summaries(source_rows[at_site], groups[at_site])
            for client, rows in clients.items():
                places = portion.places_of(rows)
                if not len(places):
                    continue
                if experiment.data.as_0_3:
                    report = source.summarise_as_0_3(source_rows[places])
                else:
                    floor = Floor(groups[places], fewest)
                    blank = blanks[site_numbers[places[0]]]
                    report = source.summarise(blank, source_rows[places], floor)
                reports[client].append(report)
        return reports

    def _check_are_features(self, values: Values) -> None:
        """Whoever names the model's columns must not reach a label, a patient or a dropped one."""
        offered = set(map(column_key, values.headings))
        for column in self.spec.columns:
            if values.table.has(column.name) and column_key(column.name) not in offered:
                raise ExperimentError(
                    f"The model is to read the column '{column.name}', which is dropped, or holds "
                    "the label, site, split or group. Leave it out of the experiment's "
                    "data.columns, or list it in its data.drop-columns.",
                    f"The table is {values.table.name}.",
                )

    def _check_names_no_patient(self, source: TableSource) -> None:
        """Whoever names the model's columns could otherwise ask whether some patient is here."""
        for column in self.spec.columns:
            if names_a_person(column.name) and source.patient_columns.names_patients(column.name):
                raise ExperimentError(
                    f"The model is to read the column '{column.name}', which names patients. If "
                    "it does not, whoever holds the table must list it in data.category-columns "
                    "or data.number-columns."
                )

    def _encode(self, notices: Notices) -> None:
        """Encode every row now, so that a fault shows before any training."""
        for portion in self.portions:
            portion.stored.source.encoded(self.spec)
            notices.caveat(*portion.stored.source.values.caveats)

    def _check_declared(self, data: Data, strict: bool, notices: Notices) -> None:
        """Say how the rows differ from `data.columns`. If `strict`, refuse what is misread."""
        declared = {column_key(column.name) for column in data.columns}
        headings = dict.fromkeys(name for values in self.all_values for name in values.headings)
        unused = [heading for heading in headings if column_key(heading) not in declared]
        if unused:
            notices.note(
                f"These columns are not in data.columns, and so not used: {some(unused, 20)}."
            )
        rows = self.read(np.arange(len(self.site_numbers)))
        for number in np.unique(self.site_numbers):
            at_site = self.site_numbers == number
            place = f"At {self.sites[number]}: " if self.sites else ""
            groups = self.groups[at_site]
            notices.caveat(*unlike_declared(rows[at_site], groups, data.columns, strict, place))


def _cells(values: Values, column: Column, rows: Array) -> pa.Array:
    if not values.table.has(column.name):
        return pa.nulls(len(rows), pa.string() if column.categories else pa.float64())
    if not column.categories:
        return pa.array(values.numbers(column.name)[rows], from_pandas=True)
    names, places = values.cells(column.name).categories
    return pa.array(np.array([*names, None], object)[places[rows]], pa.string())
