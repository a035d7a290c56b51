"""Whether a model gives usable outputs. Finite weights can still overflow."""

import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import NotFiniteError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.spec import ModelSpec

NOT_FINITE = "the model's outputs are not finite"


def are_finite(logits: Tensor) -> bool:
    """Whether every row has a softmax. A masked class has minus infinity, and that is fine."""
    return bool(logits.logsumexp(1).isfinite().all())


def require_finite(logits: Tensor) -> Tensor:
    if not are_finite(logits):
        raise NotFiniteError(NOT_FINITE)
    return logits


@torch.no_grad()
def probe(model: Classifier) -> Tensor:
    """The logits of made-up examples, for whoever has no data."""
    device = next(model.parameters()).device
    return model.classify(model.extract(model.inputs.probes().to(device)))


def gives_finite_outputs(spec: ModelSpec, arrays: Arrays) -> bool:
    return are_finite(probe(build_model(spec).adopt(arrays)))
