"""Gives a table's ONNX model one input for each column, with the categories as text."""

import math
from collections.abc import Sequence
from typing import Any

from fedmeadow.common.errors import InputError, import_extra
from fedmeadow.common.modalities.rows.cells.rules import numbers_among
from fedmeadow.common.modalities.rows.cells.spellings import (
    NO_WORDS,
    YES_WORDS,
    CategoryFinder,
    spelling_key,
)
from fedmeadow.common.modalities.tables.spec import UNKNOWN, Column, TableSpec
from fedmeadow.common.names.spelling import category_key
from fedmeadow.common.names.words import USUAL_MISSING

ROWS = "rows"  # the input of the model as PyTorch exports it
_INNER = "fedmeadow/"  # in front of every name but the inputs and outputs
_ML = "ai.onnx.ml"


def with_named_columns(exported: Any, spec: TableSpec) -> Any:
    """Return the `onnx.ModelProto` with an input for each column in place of its matrix."""
    columns = spec.columns
    onnx = import_extra("onnx", "onnx", "Export")
    make = onnx.helper
    kinds = onnx.TensorProto
    taken = {column.name for column in columns} & {output.name for output in exported.graph.output}
    if taken:
        raise InputError(
            f"The column '{min(taken)}' has the name of an output. Rename it, and train anew."
        )
    model = onnx.compose.add_prefix(exported, _INNER, rename_outputs=False)
    axis = f"{_INNER}second axis"
    inputs = []
    nodes = []
    model.graph.initializer.append(make.make_tensor(axis, kinds.INT64, [1], [1]))
    parts = [f"{_INNER}column {place}" for place in range(len(columns))]
    for column, part in zip(columns, parts, strict=True):
        kind = kinds.STRING if column.categories else kinds.FLOAT
        inputs.append(make.make_tensor_value_info(column.name, kind, ["batch"]))
        cells = f"{part} cells"
        read = _read_categories if column.categories else _read_numbers
        nodes += read(make, column, (*spec.missing, *column.missing), cells)
        nodes.append(make.make_node("Unsqueeze", [cells, axis], [part]))
    nodes += [make.make_node("Concat", parts, [_INNER + ROWS], axis=1), *model.graph.node]
    for field, values in ((model.graph.input, inputs), (model.graph.node, nodes)):
        del field[:]
        field.extend(values)
    model.opset_import.append(make.make_opsetid(_ML, 2))
    return model


def _read_numbers(make: Any, column: Column, missing: Sequence[str], cells: str) -> list[Any]:
    """Return the nodes that give `cells` the column's numbers, with NaN in place of its codes."""
    codes = sorted({*numbers_among(missing), *column.far_codes})
    if not codes:
        return [make.make_node("Identity", [column.name], [cells])]
    gaps = f"{cells} gaps"
    lookup = {"keys_floats": codes, "values_floats": [math.nan] * len(codes), "default_float": 0.0}
    return [
        make.make_node("LabelEncoder", [column.name], [gaps], domain=_ML, **lookup),
        make.make_node("Add", [column.name, gaps], [cells]),
    ]


def _read_categories(make: Any, column: Column, missing: Sequence[str], cells: str) -> list[Any]:
    """Return the node that gives `cells` the places of the column's categories."""
    codes = _codes(column, missing)
    lookup = {"keys_strings": list(codes), "values_floats": list(codes.values())}
    return [
        make.make_node(
            "LabelEncoder", [column.name], [cells], domain=_ML, default_float=UNKNOWN, **lookup
        )
    ]


def _codes(column: Column, missing: Sequence[str]) -> dict[str, float]:
    """ONNX compares text exactly, so each category is listed in its usual spellings."""
    finder = CategoryFinder(column.categories, column.answers, column.as_0_3)
    names = [*column.categories, *YES_WORDS, *NO_WORDS, "0", "1"]
    names += [key(name) for name in column.categories for key in (spelling_key, category_key)]
    places = {name: finder.place_of(name) for name in _in_each_case(names)}
    codes = {name: float(place) for name, place in places.items() if place is not None}
    return codes | dict.fromkeys(_in_each_case(("NaN", *USUAL_MISSING, *missing)), math.nan)


def _in_each_case(names: Sequence[str]) -> list[str]:
    cases = (str.lower, str.upper, str.title, str.capitalize, str)
    return [case(name) for case in cases for name in names]
