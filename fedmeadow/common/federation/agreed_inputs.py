"""What a spec needs beside its classes: a table's encoding, or the shape of a text encoder."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.cached.decoded import Decoded
from fedmeadow.common.data.rows.encoding import agree_on_encoding, declared_encoding
from fedmeadow.common.data.rows.floor import Floor
from fedmeadow.common.data.rows.site_differences import unlike_declared, unlike_training
from fedmeadow.common.data.rows.summary import ColumnSummary
from fedmeadow.common.errors import DeclarationError, ExperimentError, InputError, suggest
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.models.text.hub import describe_encoder
from fedmeadow.common.names.patient_headings import names_a_person
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.text import some

if TYPE_CHECKING:
    from fedmeadow.common.data.rows.stored import Contents


def summarise(
    pool: Pool,
    clients: Mapping[str, Array],
    experiment: Experiment,
    fewest: int = FLOOR,
    as_0_3: bool = False,
) -> dict[str, list[list[ColumnSummary]]]:
    """Return what each client says of its training rows, for each source that it has rows of."""
    reports: dict[str, list[list[ColumnSummary]]] = {client: [] for client in clients}
    if pool.spec.kind != "table" or experiment.data.columns or experiment.privacy.hides_clients:
        return reports
    for span in pool.spans:
        stored = span.decoded
        assert not isinstance(stored, Decoded)
        groups = pool.groups[span.start : span.stop]
        homes = pool.homes[span.start : span.stop]
        # A simulated site judges its columns by its own rows, as the real one would.
        blanks = {
            home: stored.contents.blank_summaries(stored.rows[homes == home], groups[homes == home])
            for home in np.unique(homes)
        }
        for client, rows in clients.items():
            places = rows[(span.start <= rows) & (rows < span.stop)] - span.start
            if not len(places):
                continue
            if as_0_3:
                report = stored.contents.summarise_as_0_3(stored.rows[places])
            else:
                floor = Floor(groups[places], max(fewest, FLOOR))
                blank = blanks[homes[places[0]]]
                report = stored.contents.summarise(blank, stored.rows[places], floor)
            reports[client].append(report)
    return reports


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
        encoder = describe_encoder(experiment.model)
        return spec.model_copy(update={"encoder": encoder}), [encoder.in_words()], []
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
    notes = agreed.notes
    caveats = agreed.caveats
    return spec.model_copy(update={"columns": agreed.columns}), notes, caveats


def check_listed_columns(pool: Pool, data: Data) -> None:
    """A mistyped name would leave in a column that was meant to go."""
    headings = [h for own in _contents(pool) for h in own.values.table.headings]
    listed = {
        "drop-columns": data.drop_columns,
        "category-columns": data.category_columns,
        "number-columns": data.number_columns,
    }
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


def check_patients(pool: Pool, strict: bool) -> tuple[list[str], list[str]]:
    """Return notes and caveats on the columns that name patients. If `strict`, refuse instead."""
    notes: list[str] = []
    caveats: list[str] = []
    for span in pool.spans if pool.spec.kind == "table" else ():
        assert not isinstance(span.decoded, Decoded)
        columns = span.decoded.contents.patient_columns
        groups = pool.groups[span.start : span.stop]
        caveats += columns.doubts(span.decoded.rows, groups)
        notes += columns.notes(span.decoded.rows, groups)
    if caveats and strict:
        raise InputError(caveats[0])
    return notes, caveats


def check_names_no_patient(pool: Pool) -> None:
    """Whoever names the model's columns could otherwise ask whether some patient is here."""
    for contents in _contents(pool):
        for column in pool.spec.columns:
            if names_a_person(column.name) and contents.patient_columns.names_patients(column.name):
                raise ExperimentError(
                    f"The model is to read the column '{column.name}', which names patients. If "
                    "it does not, whoever holds the table must list it in data.category-columns "
                    "or data.number-columns."
                )


def check_inputs(pool: Pool) -> list[str]:
    """Encodes every row now, so that a fault shows before any training. Returns caveats."""
    for own in _contents(pool) if pool.spec.columns else ():
        own.encoded(pool.spec)
    return [caveat for own in _contents(pool) for caveat in own.values.caveats]


def check_declared(pool: Pool, data: Data, strict: bool) -> tuple[list[str], list[str]]:
    """Return notes and caveats on how the rows differ from `data.columns`.

    If `strict`, values that the model would misread are refused.
    """
    if not (data.columns and pool.spec.columns):
        return [], []
    declared = {column_key(one.name) for one in data.columns}
    headings = dict.fromkeys(h for own in _contents(pool) for h in own.values.headings)
    unused = [heading for heading in headings if column_key(heading) not in declared]
    notes = [f"These columns are not in data.columns, and so not used: {some(unused, 20)}."]
    rows = pool.inputs(np.arange(len(pool.labels)))
    caveats = []
    for home in np.unique(pool.homes):
        at_home = pool.homes == home
        place = f"At {pool.sites[home]}: " if pool.sites else ""
        for misfit in unlike_declared(rows[at_home], pool.groups[at_home], data.columns):
            if strict and misfit.cure:
                raise DeclarationError(
                    f"{place}{misfit.fault} {misfit.cure} With data.strict = false the run goes on."
                )
            caveats.append(misfit.fault)
    return notes if unused else [], list(dict.fromkeys(caveats))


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
