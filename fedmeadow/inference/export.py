"""A model as one ONNX file, from the inputs as a user has them to the task's outputs."""

import logging
import warnings
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from fedmeadow.common.device import CPU
from fedmeadow.common.errors import InputError, RunError, explain, import_extra
from fedmeadow.common.modalities.inputs import Export
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.spec import networks_of
from fedmeadow.common.storage import replacing
from fedmeadow.inference.export_state import SUFFIX, export_state


class _Exported(nn.Module):
    def __init__(self, model: Classifier, export: Export) -> None:
        super().__init__()
        self.model = model
        self.features = export.features or model.features

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        logits = self.model.classify(self.features(*inputs))
        return tuple(self.model.task.export_outputs(logits, self.model.decision).values())


def export_of(model: Classifier) -> Export:
    """Return what the model's ONNX file takes."""
    return networks_of(model.spec).export(model.backbone)


def export(model: Classifier, to: Path) -> None:
    """Write the new file `to`: a state dict if its suffix says so, and otherwise ONNX."""
    if to.suffix == SUFFIX:
        export_state(model, to)
    else:
        _export_onnx(model, to)


def _export_onnx(model: Classifier, to: Path) -> None:
    import_extra("onnxscript", "onnx", "Export")
    if to.exists():
        raise InputError(f"{to} exists already. Choose another file.")
    if not all(parameter.is_cpu for parameter in model.parameters()):
        # The probes are on the CPU, and the caller's model stays where it is.
        model = deepcopy(model).to(CPU)
    spec = model.spec
    export = export_of(model)
    outputs = model.task.export_outputs(torch.zeros(1, model.task.outputs), model.decision)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Exported(model, export).eval(),
                tuple(export.inputs.values()),
                input_names=list(export.inputs),
                output_names=list(outputs),
                dynamic_shapes={"inputs": (export.axes,) * len(export.inputs)},
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = explain(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise RunError(f"PyTorch cannot export '{spec.architecture}': {cause}") from None
    assert program is not None
    program.model.metadata_props.update(model.task.export_metadata(model.decision))
    program.model.metadata_props.update(export.metadata)
    exported = export.finish(program.model_proto)
    with replacing(to) as scratch:
        scratch.write_bytes(exported.SerializeToString())
