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

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, decision = self.model(images), self.model.decision
        outputs = logits, self.model.task.probabilities(logits)
        if decision.cutoffs:
            return *outputs, logits >= logits.new_tensor(decision.cutoffs)
        if decision.cutoff is None or decision.positive is None:
            return outputs
        is_positive = torch.arange(logits.shape[1], device=logits.device) == decision.positive
        others = logits.masked_fill(is_positive, -torch.inf)
        found = logits[:, decision.positive] - others.logsumexp(1) >= decision.cutoff
        return *outputs, others.argmax(1).masked_fill(found, decision.positive)


def export_onnx(model: Classifier, to: Path) -> None:
    import_extra("onnxscript", "onnx", "Export")
    if to.exists():
        raise InputError(f"{to} exists already. Choose another file.")
    spec, images = model.spec, model.inputs.probes()
    positive, threshold = model.decision.positive, model.decision.threshold
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _WithProbabilities(model).eval(),
                (images,),
                input_names=["images"],
                output_names=["logits", "probabilities", *["label"] * model.decision.has_threshold],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = explain(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise RunError(f"PyTorch cannot export '{spec.architecture}': {cause}") from None
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(spec.classes)
    if positive is not None:
        program.model.metadata_props["positive"] = spec.classes[positive]
    if threshold is not None:
        program.model.metadata_props["threshold"] = repr(threshold)
    if spec.multi_label:
        thresholds = model.decision.thresholds or [0.5] * len(spec.classes)
        program.model.metadata_props["thresholds"] = json.dumps(thresholds)
    program.model.metadata_props["rendering"] = spec.rendering.model_dump_json()
    with replacing(to) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
