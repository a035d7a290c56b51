"""What `model.pretrained` changes among the defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedmeadow.common.config.settings import ADAMW_LR, Experiment, Model
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec, is_factory, library_of
from fedmeadow.common.models.weights_file import stored_spec

# Under label skew, ordinary fine-tuning ruins good features.
_GENTLE_METHOD = "fedavg+lda"
_GENTLE_TRAINING = {"lr": 0.003, "clip": 10.0, "freeze-norm": True}
_GENTLE_ADAMW_LR = 1e-4
_FIRST_FORMAT_TO_LOOK = 3  # earlier ones take every module of a user for untrained
# The published weights of these have an ImageNet stem, which ours lack on small images.
_PUBLISHED = {
    "resnet18": "torchvision:resnet18",
    "resnet34": "torchvision:resnet34",
    "resnet50": "torchvision:resnet50",
    "mobilenetv2": "torchvision:mobilenet_v2",
}


def with_own_weights(tables: Mapping[str, Any], asked: Experiment) -> dict[str, Any]:
    """Default `model.pretrained` to true for a user's own module whose weights are trained.

    `tables` are valid already, and `asked` is what they say.
    """
    model = tables.get("model", {})
    names = set(asked.model.names)
    is_own = len(names) == 1 and is_factory(asked.model.names[0])
    is_open = "pretrained" not in model and asked.format >= _FIRST_FORMAT_TO_LOOK
    if not (is_own and is_open) or asked.data.kind in ("table", "text"):
        return dict(tables)

    from fedmeadow.common.models.own_weights import own_weights  # loads PyTorch

    if not own_weights(asked.model.names[0]).trained:
        return dict(tables)
    return {**tables, "model": model | {"pretrained": True}}


def with_start_defaults(tables: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """`tables` are valid already, and `model` is their own. Every key that they set stays."""
    if not model.pretrained or tables.get("data", {}).get("kind") in ("table", "text"):
        return dict(tables)
    # A file on the SuperLink's machine is not here to ask.
    source = str(model.pretrained)
    named = "name" in tables["model"]
    readable = model.pretrained is not True and not named and Path(source).exists()
    stored = stored_spec(source) if readable else None
    name = _architecture(model, stored)
    norm = {"norm": stored.norm} if stored else {}
    gentle: dict[str, Any] = dict(_GENTLE_TRAINING)
    if tables.get("train", {}).get("optimiser") == "adamw":
        gentle["lr"] = ADAMW_LR if model.tune == "head" else _GENTLE_ADAMW_LR
    return {
        "method": _GENTLE_METHOD,
        **tables,
        "data": _rendering_of_start(tables, model) | tables.get("data", {}),
        "model": {"head": "lda", **norm, **tables["model"], "name": name},
        "train": gentle | tables.get("train", {}),
    }


def _rendering_of_start(tables: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Return the keys of [data] that show a backbone its images as it has learnt them."""
    source = model.pretrained
    all_set = {"resize", "window"} <= tables.get("data", {}).keys()
    if all_set or tables.get("format") in (1, 2):  # those formats took neither over
        return {}
    stored = stored_spec(source) if isinstance(source, str) and Path(source).exists() else None
    if stored is None:
        return {}
    window = stored.rendering.window
    return {
        "resize": stored.rendering.resize,
        "window": list(window) if isinstance(window, tuple) else window or "auto",
    }


def _architecture(model: Model, spec: ModelSpec | None) -> str:
    name = model.names[0]
    if model.pretrained is True:
        if name not in _PUBLISHED and not (library_of(name) or is_factory(name)):
            raise InputError(
                f"model.name = '{name}' has no published weights. Choose one of "
                f"{', '.join(_PUBLISHED)}, 'timm:NAME' or 'torchvision:NAME', or set "
                "model.pretrained to a safetensors file or a run folder."
            )
        return _PUBLISHED.get(name, name)
    if not spec:
        return name
    if is_factory(spec.architecture):
        raise InputError(
            f"{model.pretrained} was built by '{spec.architecture}', and using it runs that code. "
            "If you trust it, set model.name to that."
        )
    return spec.architecture
