"""Which kind of data a model takes."""

from fedmeadow.common.inputs.images import Images
from fedmeadow.common.inputs.kind import Inputs
from fedmeadow.common.inputs.table import TableRows
from fedmeadow.common.inputs.texts import Texts
from fedmeadow.common.models.spec import ModelSpec


def inputs_of(spec: ModelSpec) -> Inputs:
    if spec.kind != "images":
        return TableRows(spec.columns) if spec.kind == "table" else Texts()
    return Images(spec.image_size, spec.channels, spec.mean, spec.std)
