"""A model as one ONNX file, from raw pixels to logits and probabilities."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fedmeadow.common.errors import InputError, RunError, explain, import_extra
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.storage import replacing


class _WithProbabilities(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(images)
        return logits, self.model.task.probabilities(logits)


def export_onnx(model: Classifier, to: Path) -> None:
    import_extra("onnxscript", "onnx", "Export")
    if to.exists():
        raise InputError(f"{to} exists already. Choose another file.")
    spec, images = model.spec, model.inputs.probes()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _WithProbabilities(model).eval(),
                (images,),
                input_names=["images"],
                output_names=["logits", "probabilities"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = explain(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise RunError(f"PyTorch cannot export '{spec.architecture}': {cause}") from None
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(spec.classes)
    program.model.metadata_props["rendering"] = spec.rendering.model_dump_json()
    with replacing(to) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
