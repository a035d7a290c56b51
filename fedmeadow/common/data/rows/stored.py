"""A source's rows as a model reads them, and what a client says of its own."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import distinct
from fedmeadow.common.data.rows.cells import Values
from fedmeadow.common.data.rows.column_types import Nature, nature_of
from fedmeadow.common.data.rows.earlier_report import as_0_3_reported
from fedmeadow.common.data.rows.floor import Floor
from fedmeadow.common.data.rows.patient_columns import PatientColumns
from fedmeadow.common.data.rows.roles import Roles
from fedmeadow.common.data.rows.summary import LONGEST_NAME, ONE_EACH, ColumnSummary
from fedmeadow.common.errors import InputError
from fedmeadow.common.inputs.columns import Column
from fedmeadow.common.inputs.table import UNKNOWN
from fedmeadow.common.inputs.texts import MOST_BYTES, pack_texts
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.names.spelling import category_key, column_key, tidy_name

_MOST_PADDED = 2 << 30  # bytes
_CHANCE_BITS = 12  # two rows are copies only if chance would make them equal this seldom


def encode(values: Values, spec: ModelSpec) -> Array:
    """Every row, as `TableRows` or `Texts` stores it."""
    if spec.kind == "text":
        texts = values.table.column(values.headings[0])
        longest = min(pc.max(pc.binary_length(texts)).as_py() or 0, MOST_BYTES)
        if len(texts) * longest > _MOST_PADDED:
            raise InputError(
                f"{values.table.name} has {len(texts):,} texts of up to {longest:,} bytes. Their "
                f"number times that length is limited to {_MOST_PADDED >> 30} GiB."
            )
        return pack_texts(texts.to_pylist())
    encoded = np.empty((len(values.table), len(spec.columns)), np.float32)
    for place, column in enumerate(spec.columns):
        encoded[:, place] = _encode_column(values, column)
    return encoded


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
    own = [codes.get(category_key(name[:LONGEST_NAME]), UNKNOWN) for name in names]
    encoded: Array = np.array([*own, np.nan])[places]
    return encoded


class Contents:
    """All the rows of one source. `labels` are those of its training `rows`."""

    def __init__(self, values: Values, roles: Roles, rows: Array, labels: Array):
        self.values = values
        self._roles = roles
        self._label_headings = roles.labels
        self._training = (rows, labels)
        self._encoded: tuple[tuple[Column, ...], Array] | None = None

    @cached_property
    def patient_columns(self) -> PatientColumns:
        return PatientColumns(self.values, self._roles, self._natures)

    def encoded(self, spec: ModelSpec) -> Array:
        if not self._encoded or self._encoded[0] is not spec.columns:
            self._encoded = spec.columns, encode(self.values, spec)
        return self._encoded[1]

    def blank_summaries(self, rows: Array, groups: Array) -> list[ColumnSummary]:
        """Say what each column holds, with no figure yet. `rows` are all of one site's."""
        blanks = []
        for heading, nature in self._natures.items():
            blank = _blank(heading, nature)
            is_text = nature.holds == "categories"
            if nature.holds != "identifiers" and self.patient_columns.names_patients(heading):
                blank = ColumnSummary(name=blank.name, holds="patients")
            elif nature.holds in (
                "numbers",
                "categories",
            ) and self.patient_columns.tells_patients_apart(heading, rows, groups, is_text):
                blank = blank.model_copy(update={"remarks": (*blank.remarks, ONE_EACH)})
            blanks.append(blank)
        return blanks

    def summarise(
        self, blanks: Sequence[ColumnSummary], rows: Array, floor: Floor
    ) -> list[ColumnSummary]:
        """Return a client's report on its training `rows`."""
        columns = []
        for heading, blank in zip(self._natures, blanks, strict=True):
            if blank.holds in ("numbers", "yes-no"):
                shown = floor.of_numbers(self.values.numbers(heading)[rows])
            elif blank.holds == "categories":
                names, places = self.values.cells(heading).categories
                shown = floor.of_categories(
                    names, places[rows], named=ONE_EACH not in blank.remarks
                )
            else:
                shown = floor.of_nothing()
            columns.append((blank, shown))
        return floor.report(columns)

    def summarise_as_0_3(self, rows: Array) -> list[ColumnSummary]:
        """Return the report from which a simulation of that release made its encoding."""
        return [
            as_0_3_reported(_blank(heading, nature), self.values, heading, rows)
            for heading, nature in self._natures.items()
        ]

    @cached_property
    def hashes(self) -> Array:
        """By row, of all but its label. So no choice of columns hides that the data is the same."""
        table = self.values.table
        labels = set(map(column_key, self._label_headings))
        keys = sorted(set(map(column_key, table.headings)) - labels)
        return _hash_rows([table.column(key, everywhere=False) for key in keys], len(table))

    @cached_property
    def fingerprints(self) -> Array:
        """By row, equal for copies; 0 for a row so common that it may well recur."""
        table = self.values.table
        columns = []
        bits = np.zeros(len(table))
        for heading in sorted(self.values.headings, key=column_key):
            cells = table.column(heading, everywhere=False)
            kinds, codes = distinct(cells)
            if len(kinds) < len(table) or len(self.values.headings) == 1:  # an id hides a copy
                columns.append(cells)
                bits -= np.log2(np.bincount(codes) / len(table))[codes]
        if len(self.values.headings) == 1:
            bits = pc.utf8_length(columns[0]).to_numpy()  # English has about one bit a letter
        return _hash_rows(columns, len(table)) * (bits > math.log2(len(table)) + _CHANCE_BITS)

    @cached_property
    def _natures(self) -> dict[str, Nature]:
        values = self.values
        return {name: nature_of(values, name, *self._training) for name in values.headings}


def _blank(heading: str, nature: Nature) -> ColumnSummary:
    name = tidy_name(heading)[:LONGEST_NAME]
    return ColumnSummary(name=name, holds=nature.holds, remarks=nature.remarks)


class StoredRows:
    """Some rows of a source, in the order of a survey. For images, `Decoded` does this."""

    def __init__(self, contents: Contents, rows: Array) -> None:
        self.contents = contents
        self.rows = rows
        self.notes: list[str] = []
        self.digest = hashlib.sha256(contents.hashes[rows].tobytes()).hexdigest()

    @property
    def fingerprints(self) -> Array:
        own: Array = self.contents.fingerprints[self.rows]
        return own

    def take(self, places: Array, spec: ModelSpec) -> Array:
        taken: Array = self.contents.encoded(spec)[self.rows[places]]
        return taken


def _hash_rows(columns: Sequence[pa.StringArray], count: int) -> Array:
    if not columns:
        return np.zeros(count, np.int64)
    rows = pc.binary_join_element_wise(*columns, "\0").cast(pa.binary()).to_pylist()
    digests = (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<i8")
