"""Rows that a model is to read, whether or not they have labels."""

from dataclasses import dataclass

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files.frame import Joined
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.rows.cells import Values
from fedmeadow.common.data.rows.labels import check_no_totals
from fedmeadow.common.data.rows.roles import TEXT_HEADINGS, roles_in, text_column
from fedmeadow.common.data.rows.site_differences import unlike_training
from fedmeadow.common.data.rows.splits import read_splits
from fedmeadow.common.data.rows.stored import encode
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec


@dataclass(frozen=True)
class Unlabelled:
    table: Joined
    inputs: Array
    notes: list[str]


def read_unlabelled(name: str, spec: ModelSpec, data: Data) -> Unlabelled:
    """Of a folder, the files for training. `data` says how to read their cells."""
    headings = [column.name for column in spec.columns]
    if spec.kind == "text":
        headings = [data.text_column] if data.text_column else list(TEXT_HEADINGS)
    reading = Reading(Data(text_column=data.text_column))
    wanted = Wanted(tuple(headings), alone=spec.kind == "text" or len(headings) == 1)
    frames, notes = read_splits(name, wanted, reading, labelled=False)
    table = Joined(name, [frame for _, frame in frames])
    if not len(table):
        raise InputError(f"{name} has no rows.")
    check_no_totals(table)
    if spec.kind == "text":
        headings = [text_column(table, roles_in(table, reading).features, reading)]
    values = Values(table, list(filter(table.has, headings)), spec.reading(data))
    inputs = encode(values, spec)
    notes += [note for frame in table.frames for note in frame.notes] + values.caveats
    return Unlabelled(table, inputs, [*notes, *unlike_training(name, inputs, spec.columns)])
