"""The columns of a table that name its patients, and so are never features."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.index import Index
from fedmeadow.common.data.reading import NONE
from fedmeadow.common.modalities.rows.cells.column import Cells
from fedmeadow.common.modalities.rows.cells.values import Values
from fedmeadow.common.modalities.rows.source import Roles
from fedmeadow.common.modalities.tables.spec import ColumnSummary
from fedmeadow.common.names.column_kinds import Naming, naming_of
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.text import some

_ENOUGH = 20  # patients, among whom two would share an age or a weight
_ENOUGH_IN_ORDER = 8  # patients, whose measurements would not be in the order of the rows
_FEWEST_VALUES = 3
_OFTEN = 1.5  # rows for each value; namesakes are rarer
_KEEP = "list it in data.category-columns, or state its type in data.columns"


@dataclass(frozen=True)
class _Identity:
    """Columns that together name a patient, such as a first name and a surname."""

    headings: list[str]
    known: Array  # the rows that have any of them
    codes: Array  # of those rows, equal for the same patient

    @property
    def count(self) -> int:
        return len(np.unique(self.codes))

    @property
    def repeats(self) -> bool:
        return self.count < len(self.codes)

    @property
    def repeats_often(self) -> bool:
        return _OFTEN * self.count <= len(self.codes)


@dataclass(frozen=True, eq=False)
class PatientColumns:
    """The columns of one table that name its patients, or may."""

    values: Values
    roles: Roles
    index: Index
    blanks: Mapping[str, ColumnSummary]  # what each column holds, by heading

    def names_patients(self, heading: str) -> bool:
        """Say whether this column's heading, or its likeness to a group, leaves it out."""
        identities = (*self._identities, *self._unsettled)
        named = (other for identity in identities for other in identity.headings)
        return column_key(heading) in map(column_key, (self.index.found_column, *named))

    def doubts(self, rows: Array, groups: Array) -> list[str]:
        """Name the columns that may hold the patients of these rows, and that nothing settles.

        In a table without groups, leaving such a column out would not do: its patients would be
        on both sides of the split, and each of their rows would count towards the floor.
        """
        if self._has_groups:
            return self._doubts_on_numbers(rows, groups)
        doubts = []
        for identity in self._identities:
            if identity.repeats_often or (identity.repeats and not self._names_each_row):
                cure = 'If each row is another patient, set data.group-column = "none".'
                doubts.append(self._doubt(identity, "names patients", cure))
        for identity in self._unsettled:
            doubts.append(self._doubt(identity, "may name patients", "Or drop it."))
        return doubts

    def notes(self, rows: Array, groups: Array) -> list[str]:
        """Say if the groups of these rows are smaller than their patients."""
        if "group" not in self.roles.named or naming_of(self.roles.named["group"]):
            return []
        group_of = np.full(len(self.values.table), -1)
        group_of[rows] = groups
        notes = []
        for identity in self._identities:
            held = group_of[identity.known]
            if _count_pairs(identity.codes[held >= 0], held[held >= 0]) > identity.count:
                notes.append(
                    f"In {self.values.table.name}, several groups share a value of "
                    f"'{some(identity.headings)}'. If they are one patient's, the scores are too "
                    "high: name the patients' column with data.group-column."
                )
        return notes

    def tells_patients_apart(
        self, heading: str, rows: Array, groups: Array, holds_words: bool
    ) -> bool:
        """Say whether each of a site's patients has a value of their own in this column."""
        if self._is_listed(heading):
            return False
        if not holds_words:
            numbers = self._number_of_each_patient(heading, rows, groups)
            return len(numbers) >= _ENOUGH_IN_ORDER and _is_in_order(numbers)
        cells = self.values.cells(heading).categories[1][rows]
        groups = groups[cells >= 0]
        cells = cells[cells >= 0]
        patients = len(np.unique(groups))
        if not _ENOUGH <= patients < len(groups):
            return False
        # Some patients are namesakes, and some names are misspelt.
        has_few_namesakes = len(np.unique(cells)) > 0.75 * patients
        return has_few_namesakes and _count_pairs(cells, groups) < 1.25 * patients

    def _number_of_each_patient(self, heading: str, rows: Array, groups: Array) -> Array:
        """Return the whole number that each patient has and no other shares, if there is one."""
        cells = self.values.numbers(heading)[rows]
        groups = groups[~np.isnan(cells)]
        cells = cells[~np.isnan(cells)]
        first_rows = np.sort(np.unique(groups, return_index=True)[1])
        is_unique = len(np.unique(cells)) == _count_pairs(cells, groups) == len(first_rows)
        if is_unique and len(first_rows) < len(cells) and not (cells % 1).any():
            return np.asarray(cells[first_rows])
        return np.zeros(0)

    def _doubts_on_numbers(self, rows: Array, groups: Array) -> list[str]:
        """A birth weight or an income can look just like a second number for the patient."""
        doubts = []
        for heading in self._undeclared:
            if not self._holds_numbers(heading) or self.names_patients(heading):
                continue
            numbers = self._number_of_each_patient(heading, rows, groups)
            if len(numbers) >= _ENOUGH and not _is_in_order(numbers):
                doubts.append(
                    f"Each patient has another whole number in the column '{heading}' of "
                    f"{self.values.table.name}. If it is a measurement, state its type in "
                    "data.columns. If it names the patient, list it in data.drop-columns."
                )
        return doubts

    @property
    def _has_groups(self) -> bool:
        return self.index.has_groups or self.values.data.group_column == NONE

    @property
    def _names_each_row(self) -> bool:
        rows = len(self.values.table)
        return any(identity.count == rows for identity in self._identities)

    @cached_property
    def _identities(self) -> list[_Identity]:
        """Dropped columns count too, since dropping one does not keep its patients together."""
        taken = set(map(column_key, (*self.roles.labels, *self.roles.named.values())))
        headings = [name for name in self.values.table.headings if column_key(name) not in taken]
        namings = {heading: self._naming(heading) for heading in headings}
        names = [heading for heading, naming in namings.items() if naming == "name"]
        sets = [[heading] for heading, naming in namings.items() if naming in ("number", "word")]
        if names:
            sets.append(names)
        return [self._identity(headings) for headings in sets]

    @cached_property
    def _unsettled(self) -> list[_Identity]:
        """The columns that may name patients, such as drug_name.

        There are none once the patients are known, since the floor then protects them anyway.
        """
        if self._has_groups or self._names_each_row:
            return []
        unsettled = []
        for heading in self._undeclared:
            if self._naming(heading) == "perhaps":
                identity = self._identity([heading])
                if identity.repeats_often:
                    unsettled.append(identity)
        return unsettled

    @cached_property
    def _undeclared(self) -> list[str]:
        declared = self.values.stated
        headings = [name for name in self.values.headings if not declared(name).is_complete]
        return [heading for heading in headings if not self._is_listed(heading)]

    def _holds_numbers(self, heading: str) -> bool:
        return self.blanks[heading].holds == "numbers"

    def _naming(self, heading: str) -> Naming:
        naming = naming_of(heading)
        if not naming or self._is_listed(heading):
            return ""
        cells = self._cells(heading)
        fewest = 1 if naming in ("name", "number") else _FEWEST_VALUES
        has_words = cells.yes_or_no.any()
        if (~cells.missing).sum() < fewest or (cells.is_yes_no and has_words):
            return ""
        return naming

    def _identity(self, headings: list[str]) -> _Identity:
        places = np.stack([self._cells(heading).categories[1] for heading in headings], axis=1)
        known = np.flatnonzero((places >= 0).any(axis=1))
        codes = np.unique(places[known], axis=0, return_inverse=True)[1].ravel()
        return _Identity(headings, known, codes)

    def _cells(self, heading: str) -> Cells:
        """A column that is dropped may be lacking in some of the files."""
        column = self.values.table.column(heading, everywhere=False)
        return Cells(heading, column, self.values.data)

    def _is_listed(self, heading: str) -> bool:
        return self.values.stated(heading).is_kept

    def _doubt(self, identity: _Identity, verdict: str, cure: str) -> str:
        heading = identity.headings[-1]
        return (
            f"The column '{heading}' of {self.values.table.name} {verdict}: "
            f"{len(identity.codes):,} rows share {identity.count:,} values. Unless it is their "
            "group, one patient is both trained and tested on, and the scores are too high. Set "
            f'data.group-column = "{heading}". If it names no patient, {_KEEP}. {cure}'
        )


def _count_pairs(cells: Array, groups: Array) -> int:
    return int(np.unique(np.stack([cells, groups]), axis=1).shape[1])


def _is_in_order(numbers: Array) -> bool:
    return bool((np.diff(numbers) > 0).all())
