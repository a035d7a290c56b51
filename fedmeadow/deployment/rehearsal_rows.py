"""A simulated client's rows or texts as a site's Parquet file."""

from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.labels.groups import RANKED
from fedmeadow.common.data.rows.cells import Values
from fedmeadow.common.data.rows.stored import StoredRows
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.inputs.columns import Column
from fedmeadow.common.names.spelling import column_key


def write_rows(file: Path, pool: Pool, rows: Array, groups: Array | None) -> None:
    """Only the columns that the model reads, under the usual headings. `rows` are in order."""
    spec = pool.spec
    parts = []
    for column in (c for c in spec.columns if column_key(c.name) in ("label", "site", "split")):
        raise InputError(
            f"A site would not take the column '{column.name}' for a feature. Rename it."
        )
    for span in pool.spans + pool.validation_spans:
        stored = span.decoded
        assert isinstance(stored, StoredRows)
        own = stored.rows[rows[(span.start <= rows) & (rows < span.stop)] - span.start]
        values = stored.contents.values
        columns = {column.name: _cells(values, column, own) for column in spec.columns}
        parts.append(
            pa.table(columns or {"text": values.table.column(values.headings[0]).take(own)})
        )
    labels = [
        "|".join(compress(spec.classes, label)) if spec.multi_label else spec.classes[label]
        for label in pool.labels[rows].tolist()
    ]
    table = pa.concat_tables(parts).append_column("label", pa.array(labels, pa.string()))
    if groups is not None:
        table = table.append_column("group", pa.array(groups))
        table = table.replace_schema_metadata({RANKED: b"true"})
    pq.write_table(table, file)


def _cells(values: Values, column: Column, rows: Array) -> pa.Array:
    if not values.table.has(column.name):
        return pa.nulls(len(rows), pa.string() if column.categories else pa.float64())
    if not column.categories:
        return pa.array(values.numbers(column.name)[rows], from_pandas=True)
    names, places = values.cells(column.name).categories
    return pa.array(np.array([*names, None], object)[places[rows]], pa.string())
