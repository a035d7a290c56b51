"""What a model makes of its inputs: whether its outputs are usable, and what moves them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import NotFiniteError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Stream
from fedmeadow.common.models.spec import ModelSpec, networks_of
from fedmeadow.common.tasks.decision import Decision

_SAMPLE = 1000

NOT_FINITE = "the model's outputs are not finite"


def are_finite(logits: Tensor) -> bool:
    """Say whether every row has a softmax. A masked class's minus infinity is fine."""
    return bool(logits.logsumexp(1).isfinite().all())


def require_finite(logits: Tensor) -> Tensor:
    """Return the logits, or raise NotFiniteError."""
    if not are_finite(logits):
        raise NotFiniteError(NOT_FINITE)
    return logits


@torch.no_grad()
def probe(model: Classifier) -> Tensor:
    """Return the logits of made-up examples, for whoever has no data."""
    device = next(model.parameters()).device
    return model.classify(model.extract(model.inputs.probes().to(device)))


def gives_finite_outputs(spec: ModelSpec, arrays: Arrays) -> bool:
    """Say whether these arrays give usable outputs. Finite weights can still overflow."""
    return are_finite(probe(build_model(spec).adopt(arrays)))


def count_inputs(model: Classifier, *splits: Tensor | Stream) -> dict[str, int]:
    """Return how many of these inputs are of each sort that the model's modality counts."""
    counts = dict.fromkeys(model.spec.inputs.counted, 0)
    if not counts:
        return counts
    for inputs in splits:
        for batch in inputs.split(model.inputs.chunk):
            for key, count in model.inputs.count(model.backbone, batch).items():
                counts[key] += count
    return counts


def check_inputs(model: Classifier, inputs: Tensor | Stream, data: Data) -> None:
    """Refuse inputs that the model cannot read, going by an even sample of them."""
    if model.spec.inputs.counted and data.strict and not data.as_0_3:
        sample = inputs[:: len(inputs) // _SAMPLE + 1]
        model.spec.inputs.check_counts(count_inputs(model, sample), len(sample))


def explain_model(spec: ModelSpec, arrays: Arrays, decision: Decision) -> dict[str, Any]:
    """Return the summary's entries on which parts of its inputs matter to a model."""

    @cache
    def model() -> Classifier:  # most modalities have nothing to say, and then none is built
        return build_model(spec).adopt(arrays)

    def contrast(inputs: Tensor) -> Tensor | None:
        return model().task.contrast(model().head_logits(model().extract(inputs)), decision)

    return networks_of(spec).explain(contrast)
