"""Which kind of data and of target a model has. A new kind is chosen here, and nowhere else."""

from fedmeadow.common.inputs.images import Images
from fedmeadow.common.inputs.kind import Inputs
from fedmeadow.common.inputs.table import TableRows
from fedmeadow.common.inputs.texts import Texts
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.tasks.multi_label import MultiLabel
from fedmeadow.common.tasks.single_label import SingleLabel
from fedmeadow.common.tasks.task import Task


def inputs_of(spec: ModelSpec) -> Inputs:
    if spec.kind != "images":
        return TableRows(spec.columns) if spec.kind == "table" else Texts()
    return Images(spec.image_size, spec.channels, spec.mean, spec.std)


def task_of(spec: ModelSpec) -> Task:
    return MultiLabel(spec.classes) if spec.multi_label else SingleLabel(len(spec.classes))
