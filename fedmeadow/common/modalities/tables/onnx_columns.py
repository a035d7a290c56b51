"""Gives a table's ONNX model one input for each column, with the categories as text."""

import math
from collections.abc import Sequence
from typing import Any

from fedmeadow.common.errors import InputError, import_extra
from fedmeadow.common.modalities.tables.spec import UNKNOWN, Column, TableSpec
from fedmeadow.common.names.spelling import category_key
from fedmeadow.common.names.words import NO, USUAL_MISSING, YES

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
        cells = column.name
        inputs.append(make.make_tensor_value_info(column.name, kind, ["batch"]))
        if column.categories:
            codes = _codes(column, spec.missing)
            cells = f"{part} codes"
            lookup = {"keys_strings": list(codes), "values_floats": list(codes.values())}
            nodes.append(
                make.make_node(
                    "LabelEncoder",
                    [column.name],
                    [cells],
                    domain=_ML,
                    default_float=UNKNOWN,
                    **lookup,
                )
            )
        nodes.append(make.make_node("Unsqueeze", [cells, axis], [part]))
    nodes += [make.make_node("Concat", parts, [_INNER + ROWS], axis=1), *model.graph.node]
    for field, values in ((model.graph.input, inputs), (model.graph.node, nodes)):
        del field[:]
        field.extend(values)
    model.opset_import.append(make.make_opsetid(_ML, 2))
    return model


def _codes(column: Column, missing: Sequence[str]) -> dict[str, float]:
    """ONNX compares text exactly, so each category is listed in its usual spellings."""
    named = dict.fromkeys((*USUAL_MISSING, *missing), math.nan)
    for code, name in enumerate(column.categories):
        key = category_key(name)
        same = {"1": YES, "0": NO}.get(key, ())
        named |= dict.fromkeys((name, key, *same), float(code))
    cases = (str.lower, str.upper, str.title, str.capitalize, str)
    return {"NaN": math.nan} | {case(name): code for case in cases for name, code in named.items()}
