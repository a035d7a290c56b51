"""Trained weights, back in the class that built the model."""

import json
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from fedmeadow.common.arrays import nest, unnest
from fedmeadow.common.device import seeded
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.settings import library_of
from fedmeadow.common.models.classifier import BACKBONE, HEAD, Classifier, to_tensors, tukey
from fedmeadow.common.models.foreign import adopt_module, make_module
from fedmeadow.common.models.heads import FrameHead, as_linear
from fedmeadow.common.models.spec import is_factory
from fedmeadow.common.notices import tell
from fedmeadow.common.seeds import derive_seed
from fedmeadow.common.storage import write_bytes
from fedmeadow.common.text import some

SUFFIX = ".safetensors"
_OTHERWISE = "api.load_into adds that to an object of your class."


def export_state(model: Classifier, to: Path) -> None:
    """Write the new file `to` as a plain state dict, whose metadata describes the model."""
    if to.exists():
        raise InputError(f"{to} exists already. Choose another file.")
    spec = model.spec
    if not (is_factory(spec.architecture) or library_of(spec.architecture) == "torchvision"):
        raise InputError(
            f"A state dict is for your own class or torchvision's, and '{spec.architecture}' is "
            "neither. Export it as ONNX, or load it with api.load_model."
        )
    if model.power is not None:
        raise InputError(
            f"This model transforms its features before its head, which no state dict can say. "
            f'{_OTHERWISE} Or train with ccvr.transform = "none".'
        )
    with seeded(derive_seed(0, "model")):
        fresh = make_module(spec).state_dict()  # for the constants that do not travel
    head, trained = _trained_state(model)
    if f"{head}.bias" not in fresh and trained.pop(f"{head}.bias").any():
        raise InputError(f"Training gave '{head}' a bias, which your class lacks. {_OTHERWISE}")
    state = {
        k: t.clone(memory_format=torch.contiguous_format) for k, t in (fresh | trained).items()
    }
    about = spec.model_dump() | _thresholds(model)
    if model.decision.is_balanced and not isinstance(model.head, FrameHead):
        about["shifts"] = model.decision.shifts
    write_bytes(to, save(state, {key: json.dumps(value) for key, value in about.items()}))


def _thresholds(model: Classifier) -> dict[str, object]:
    """Return the model's thresholds, under the names that they have in an ONNX file."""
    decision = model.decision
    if decision.cutoffs:
        return {"thresholds": decision.thresholds}
    if decision.cutoff is None or decision.positive is None:
        return {}
    return {"positive": model.spec.classes[decision.positive], "threshold": decision.threshold}


def load_into(module: nn.Module, model: Classifier) -> None:
    """Put the model's weights into `module`, of which it was built from a copy."""
    name, trained = _trained_state(model)
    head = module.get_submodule(name)
    assert isinstance(head, nn.Linear)
    if head.bias is None:
        head.bias = nn.Parameter(head.weight.new_zeros(head.out_features))
    module.load_state_dict(module.state_dict() | trained)
    for key in [k for k, hook in head._forward_pre_hooks.items() if isinstance(hook, _Transform)]:
        del head._forward_pre_hooks[key]  # of an earlier call
    if model.power is not None:
        head.register_forward_pre_hook(_Transform(float(model.power)))


class _Transform:
    def __init__(self, power: float) -> None:
        self._power = power

    def __call__(self, _head: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (tukey(inputs[0], self._power),)


def _trained_state(model: Classifier) -> tuple[str, dict[str, Tensor]]:
    """Return the name of its head, and its tensors under the names that its class gives them."""
    if model.earlier_stages:
        raise InputError(
            "This model's head reads the backbone's earlier stages, which the head of your class "
            "cannot. Export it as ONNX, or use api.load_model. Or train with "
            'model.features = "last".'
        )
    arrays = model.arrays()
    shifted = model.offset is not None and len(model.offset[model.offset.isfinite()].unique()) > 1
    if isinstance(model.head, FrameHead) and (shifted or model.decision.has_threshold):
        raise InputError(
            "This model's head has a fixed frame, and a prior, a calibration or a threshold. A "
            "linear head would give other answers. Export it as ONNX, or use api.load_model."
        )
    if model.decision.has_threshold:
        tell(
            "This model has a threshold, which weights alone do not apply. Compare the "
            f"probabilities with it yourself: {json.dumps(_thresholds(model))}"
        )
    if isinstance(model.head, FrameHead):
        tell(
            "This model's head scales its features, which a linear head does not. The answers are "
            "the same. For probabilities, export it as ONNX or use api.load_model."
        )
    elif model.decision.is_balanced:
        tell(
            "This model's logits weigh all classes equally, and the largest is its answer. For "
            "probabilities, add these shifts before the softmax: "
            + some((f"{shift:.4g}" for shift in model.decision.shifts), 20)
        )
    head = to_tensors(as_linear(unnest(HEAD, arrays)))
    if model.offset is not None:
        head["bias"] += model.offset.cpu()
    head = {
        "weight": head["weight"] * model.task.scale,
        "bias": model.task.in_own_unit(head["bias"]),
    }
    with seeded(0):
        name = adopt_module(model.spec)[1]
    return name, to_tensors(unnest(BACKBONE, arrays)) | nest(f"{name}.", head)
