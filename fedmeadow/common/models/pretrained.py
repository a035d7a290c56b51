"""Pre-trained weights, from a library, a safetensors file or an earlier run. Server only."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.config.settings import Experiment, Model
from fedmeadow.common.errors import InputError, explain
from fedmeadow.common.models.architectures.libraries import LIBRARIES
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import BACKBONE, to_arrays, to_tensors
from fedmeadow.common.models.own_weights import own_weights
from fedmeadow.common.models.spec import ModelSpec, is_factory, library_of
from fedmeadow.common.models.text.hub import encoder_arrays
from fedmeadow.common.models.trial import try_one_batch
from fedmeadow.common.models.weights_file import MODEL_FORMAT, locate_weights, stored_spec
from fedmeadow.common.text import printable

# What DataParallel, torch.compile, Lightning and our own timm models put before every name.
_WRAPPERS = ("module.", "_orig_mod.", "model.", "body.")
_OTHER_SIZE = " Set data.image-size to the size that the weights were trained at, often 224."


def has_own_weights(model: Model) -> bool:
    """Return whether the pre-trained weights are those that a user's own module comes with."""
    return model.pretrained is True and is_factory(model.names[0])


def with_preprocessing(experiment: Experiment) -> Experiment:
    """With the normalisation that the weights expect, so that no client has to look it up."""
    model = experiment.model
    data = experiment.data
    if not model.pretrained or data.kind == "text":
        return experiment
    mean = model.mean
    std = model.std
    if isinstance(model.pretrained, str) and (spec := stored_spec(model.pretrained)):
        mean, std = ([*v] * (spec.channels // len(v)) for v in (spec.mean, spec.std))
        data = data.changed(image_size=data.image_size or spec.image_size)
    elif library := library_of(model.names[0]):
        mean, std = LIBRARIES[library].normalisation(model.names[0].split(":")[1])
    elif has_own_weights(model):
        weights = own_weights(model.names[0])
        mean = list(weights.mean)
        std = list(weights.std)
    return experiment.changed(
        data=data, model=model if model.mean else model.changed(mean=mean, std=std)
    )


def initial_model(experiment: Experiment, spec: ModelSpec) -> Arrays:
    """From the seed, with the pre-trained backbone if there is one. No head is loaded."""
    for architecture in experiment.model.names:
        try_one_batch(spec.variant(architecture), experiment.data.strict)
    model = build_model(spec, experiment.seed).arrays()
    source = experiment.model.pretrained
    if spec.encoder:
        return model | nest(BACKBONE, encoder_arrays(spec.architecture, unnest(BACKBONE, model)))
    if not source or has_own_weights(experiment.model):
        return model
    given = _read(source) if isinstance(source, str) else _download(spec)
    found = {_bare(name): tensor for name, tensor in given.items()}
    origin = source if isinstance(source, str) else "the download"
    backbone = {}
    for name, fresh in unnest(BACKBONE, model).items():
        tensor = found.get(_bare(name))
        if fresh.dtype.kind != "f":  # a counter starts anew
            continue
        if tensor is None or tensor.shape != fresh.shape:
            held = "lacks it" if tensor is None else f"has {tuple(tensor.shape)}"
            raise InputError(
                f"model.pretrained does not fit model.name = '{spec.architecture}': '{name}' needs "
                f"the shape {fresh.shape}, and {origin} {held}."
                + _OTHER_SIZE
                * (tensor is not None and "pos_embed" in name)
            )
        if not tensor.float().isfinite().all():
            raise InputError(f"model.pretrained: '{name}' in {origin} holds NaN or infinity.")
        backbone[name] = tensor.float()
    return model | nest(BACKBONE, to_arrays(backbone))


def _read(source: str) -> Mapping[str, Tensor]:
    file: Path = locate_weights(source)
    if stored_spec(source):
        return to_tensors(unnest(BACKBONE, MODEL_FORMAT.read(file)[0]))
    return load_file(file)


def _download(spec: ModelSpec) -> Mapping[str, Tensor]:
    library, name = spec.architecture.split(":")
    try:
        return LIBRARIES[library].download(name, spec)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The weights of '{spec.architecture}' could not be downloaded. Without a connection, "
            "set model.name to that and model.pretrained to a safetensors file of them. "
            f"{printable(explain(error), 300)}"
        ) from None


def _bare(name: str) -> str:
    while name.startswith(_WRAPPERS):
        name = name.split(".", 1)[1]
    return name
