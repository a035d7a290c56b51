"""What a spec needs beside its classes: a table's encoding, or the shape of a text encoder."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.decoded import Decoded
from fedmeadow.common.data.pool import Pool
from fedmeadow.common.data.rows.encoding import agree_on_encoding, declared_encoding
from fedmeadow.common.data.rows.likeness import unlike_declared, unlike_training
from fedmeadow.common.data.rows.summary import FEWEST_ROWS, ColumnSummary
from fedmeadow.common.errors import ExperimentError, InputError, suggest
from fedmeadow.common.inputs.columns import column_key
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.models.text_hub import describe_encoder
from fedmeadow.common.text import some

if TYPE_CHECKING:
    from fedmeadow.common.data.rows.stored import Contents


def summarise(
    pool: Pool, rows: Array, experiment: Experiment, fewest: int = FEWEST_ROWS
) -> list[list[ColumnSummary]]:
    """What a client says of its training `rows`, for each source that it has rows of."""
    if pool.spec.kind != "table" or experiment.data.columns or experiment.privacy.hides_clients:
        return []
    return [
        span.decoded.contents.summarise(
            span.decoded.rows[own - span.start], max(fewest, FEWEST_ROWS)
        )
        for span in pool.spans
        if not isinstance(span.decoded, Decoded)
        and len(own := rows[(span.start <= rows) & (rows < span.stop)])
    ]


def agree_on_inputs(
    spec: ModelSpec,
    experiment: Experiment,
    summaries: Mapping[str, Sequence[Sequence[ColumnSummary]]],
    has_sites: bool,
) -> tuple[ModelSpec, list[str], list[str]]:
    """The whole spec, notes and caveats. `summaries` are by client."""
    if spec.kind == "images":
        return spec, [], []
    if spec.kind == "text":
        return spec.model_copy(update={"encoder": describe_encoder(experiment.model)}), [], []
    data = experiment.data
    named = {
        client + f" (source {number})" * (len(parts) > 1): part
        for client, parts in summaries.items()
        for number, part in enumerate(parts, start=1)
    }
    agreed = (
        declared_encoding(data)
        if data.columns
        else agree_on_encoding(named, data.strict, has_sites)
    )
    notes, caveats = agreed.notes, agreed.caveats
    return spec.model_copy(update={"columns": agreed.columns}), notes, caveats


def check_listed_columns(pool: Pool, data: Data) -> None:
    """A mistyped name would leave in a column that was meant to go."""
    headings = [h for own in _contents(pool) for h in own.values.table.headings]
    listed = {"drop-columns": data.drop_columns, "category-columns": data.category_columns}
    for key, names in listed.items() if pool.spec.kind != "images" else ():
        for name in (name for name in names if column_key(name) not in map(column_key, headings)):
            raise InputError(
                f"data.{key}: there is no column '{name}'. {suggest(name, headings[:50])}"
            )


def check_are_features(pool: Pool) -> None:
    """Whoever names the model's columns must not reach a label, a patient or a dropped one."""
    for values in (own.values for own in _contents(pool)):
        offered = set(map(column_key, values.headings))
        for name in (column.name for column in pool.spec.columns):
            if values.table.has(name) and column_key(name) not in offered:
                raise ExperimentError(
                    f"The model is to read the column '{name}', which is dropped, or holds the "
                    "label, site, split or group. Leave it out of the experiment's data.columns, "
                    "or list it in its data.drop-columns.",
                    f"The table is {values.table.name}.",
                )


def check_inputs(pool: Pool) -> list[str]:
    """Encodes every row now, so that a fault shows before any training. Returns caveats."""
    for own in _contents(pool) if pool.spec.columns else ():
        own.encoded(pool.spec)
    return [caveat for own in _contents(pool) for caveat in own.values.caveats]


def check_declared(pool: Pool, data: Data) -> tuple[list[str], list[str]]:
    """Notes and caveats on how the rows differ from `data.columns`."""
    if not (data.columns and pool.spec.columns):
        return [], []
    declared = {column_key(one.name) for one in data.columns}
    headings = dict.fromkeys(h for own in _contents(pool) for h in own.values.headings)
    unused = [heading for heading in headings if column_key(heading) not in declared]
    notes = [f"These columns are not in data.columns, and so not used: {some(unused, 20)}."]
    rows = pool.inputs(np.arange(len(pool.labels)))
    return notes * bool(unused), list(unlike_declared(rows, data.columns))


def unfamiliar(pool: Pool, rows: Array) -> list[str]:
    """Caveats on new rows that a finished model is to read."""
    if not pool.spec.columns:
        return []
    return [
        *check_inputs(pool),
        *unlike_training("this data", pool.inputs(rows), pool.spec.columns),
    ]


def _contents(pool: Pool) -> "list[Contents]":
    return [span.decoded.contents for span in pool.spans if not isinstance(span.decoded, Decoded)]
