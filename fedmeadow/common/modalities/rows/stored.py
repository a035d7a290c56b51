"""A source's rows as a model reads them, and as a simulated client writes them out."""

# ruff: noqa: B027 - a step that most modalities lack does nothing by default

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import distinct
from fedmeadow.common.data.files.parquet_file import RANKED
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.modalities.rows.cells import Values
from fedmeadow.common.modalities.rows.roles import Roles
from fedmeadow.common.modalities.sources import PooledInputs, Spec, StoredInputs
from fedmeadow.common.modalities.spec import InputSpec
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.targets import Targets

_CHANCE_BITS = 12  # two rows are copies only if chance would make them equal this seldom


@dataclass(eq=False)
class Contents(ABC):
    """All the rows of one source.

    Attributes:
        values: The cells of the columns that a model may read.
        roles: Which columns hold the label, the site and the like.
        training: The training rows.
        targets: Their targets.
    """

    values: Values
    roles: Roles
    training: Array
    targets: Targets
    _encoded: tuple[InputSpec, Array] | None = None

    @staticmethod
    @abstractmethod
    def encode(values: Values, spec: Any) -> Array:
        """Return every row of `values`, as a model of this `InputSpec` takes it."""

    @staticmethod
    def note_unfamiliar(
        name: str, values: Values, inputs: Array, spec: Any, notices: Notices
    ) -> None:
        """Say how these encoded `inputs` differ from those that a model was trained on."""

    def encoded(self, spec: InputSpec) -> Array:
        """Return every row as `encode` does, and keep it for the next call."""
        if not self._encoded or self._encoded[0] is not spec:
            self._encoded = (spec, self.encode(self.values, spec))
        return self._encoded[1]

    @cached_property
    def hashes(self) -> Array:
        """By row, a hash of all but its label, so that no choice of columns hides equal data."""
        table = self.values.table
        labels = set(map(column_key, self.roles.labels))
        keys = sorted(set(map(column_key, table.headings)) - labels)
        return _hash_rows([table.column(key, everywhere=False) for key in keys], len(table))

    @cached_property
    def fingerprints(self) -> Array:
        """By row, a number that is equal for copies, and 0 for a row that may well recur."""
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


class StoredRows(StoredInputs):
    """Some rows of a source, in the order of its examples."""

    def __init__(self, contents: Contents, rows: Array) -> None:
        self.contents = contents
        self.rows = rows
        self.notes = []
        self.digest = hashlib.sha256(contents.hashes[rows].tobytes()).hexdigest()

    @property
    def fingerprints(self) -> Array:
        fingerprints: Array = self.contents.fingerprints[self.rows]
        return fingerprints

    def take(self, places: Array, spec: InputSpec) -> Array:
        taken: Array = self.contents.encoded(spec)[self.rows[places]]
        return taken

    def note_unfamiliar(self, name: str, places: Array, spec: InputSpec, notices: Notices) -> None:
        inputs = self.take(places, spec)
        self.contents.note_unfamiliar(name, self.contents.values, inputs, spec, notices)


class PooledRows(PooledInputs[Spec]):
    """The rows of all sources of a pool."""

    @property
    def all_values(self) -> list[Values]:
        """The cells of each source."""
        return [portion.stored.contents.values for portion in self.portions]

    @abstractmethod
    def cells(self, values: Values, rows: Array) -> dict[str, pa.Array]:
        """Return the columns that the model reads at these rows of one source, by heading."""

    def check_named(self, data: Data) -> None:
        """A mistyped name would leave in a column that was meant to go."""
        headings = [heading for values in self.all_values for heading in values.table.headings]
        known = set(map(column_key, headings))
        listed = {
            "drop-columns": data.drop_columns,
            "category-columns": data.category_columns,
            "number-columns": data.number_columns,
        }
        for key, names in listed.items():
            for name in names:
                if column_key(name) not in known:
                    raise InputError(
                        f"data.{key}: there is no column '{name}'. {suggest(name, headings[:50])}"
                    )

    def write(self, file: Path, rows: Array, targets: Targets, groups: Array | None) -> None:
        parts = []
        for portion in (*self.portions, *self.validation):
            source_rows = portion.stored.rows[portion.places_of(rows)]
            parts.append(pa.table(self.cells(portion.stored.contents.values, source_rows)))
        labels = pa.array(targets.as_text(), pa.string())
        table = pa.concat_tables(parts).append_column("label", labels)
        if groups is not None:
            table = table.append_column("group", pa.array(groups))
            table = table.replace_schema_metadata({RANKED: b"true"})
        pq.write_table(table, file)

    def reading_written(self, data: Data, classes: Sequence[str]) -> Data:
        return data.changed(classes=list(classes))


def _hash_rows(columns: Sequence[pa.StringArray], count: int) -> Array:
    if not columns:
        return np.zeros(count, np.int64)
    rows = pc.binary_join_element_wise(*columns, "\0").cast(pa.binary()).to_pylist()
    digests = (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<i8")
