"""A model as one ONNX file, from raw pixels, cells or tokens to logits and probabilities."""

import json
import logging
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedmeadow.common.device import CPU
from fedmeadow.common.errors import InputError, RunError, explain, import_extra
from fedmeadow.common.inputs.texts import unpack_texts
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.text.backbone import TextBackbone
from fedmeadow.common.storage import replacing
from fedmeadow.inference.export_columns import ROWS, with_named_columns


class _WithProbabilities(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        backbone = self.model.backbone
        decision = self.model.decision
        if mask is not None and isinstance(backbone, TextBackbone):
            logits = self.model.classify(backbone.pooled(inputs, mask))
        else:
            logits = self.model.classify(self.model.features(inputs))
        return tuple(self.model.task.export_outputs(logits, decision).values())


def export_onnx(model: Classifier, to: Path) -> None:
    import_extra("onnxscript", "onnx", "Export")
    if to.exists():
        raise InputError(f"{to} exists already. Choose another file.")
    if not all(parameter.is_cpu for parameter in model.parameters()):
        # The probes are on the CPU, and the caller's model stays where it is.
        model = deepcopy(model).to(CPU)
    spec = model.spec
    inputs = _inputs(model)
    axes = {0: "batch"} | ({1: "tokens"} if spec.kind == "text" else {})
    outputs = model.task.export_outputs(torch.zeros(1, model.task.outputs), model.decision)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _WithProbabilities(model).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(axes,) * len(inputs),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = explain(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise RunError(f"PyTorch cannot export '{spec.architecture}': {cause}") from None
    assert program is not None
    program.model.metadata_props.update(model.task.export_metadata(model.decision))
    program.model.metadata_props.update(_about_inputs(model))
    exported = program.model_proto
    if spec.kind == "table":
        exported = with_named_columns(exported, spec.columns, spec.missing)
    with replacing(to) as scratch:
        scratch.write_bytes(exported.SerializeToString())


def _inputs(model: Classifier) -> dict[str, Any]:
    """Made-up ones, by their names in the file."""
    probes = model.inputs.probes()
    backbone = model.backbone
    if not (isinstance(backbone, TextBackbone) and isinstance(probes, Tensor)):
        return {"images" if model.spec.kind == "images" else ROWS: probes}
    tokens = backbone.tokens(unpack_texts(probes))
    padded = backbone.padded(tokens, max(map(len, tokens)))
    return dict(zip(("input_ids", "attention_mask"), padded, strict=True))


def _about_inputs(model: Classifier) -> dict[str, str]:
    if isinstance(model.backbone, TextBackbone):
        return {"tokenizer": model.backbone.padding_tokenizer()}
    if model.spec.kind == "table":
        return {"columns": json.dumps(model.spec.model_dump()["columns"])}
    return {"rendering": model.spec.rendering.model_dump_json()}
