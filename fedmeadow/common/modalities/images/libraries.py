"""The models of timm and torchvision, and their published weights."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fedmeadow.common.errors import InputError, explain, import_extra, suggest
from fedmeadow.common.modalities.images.spec import ImageSpec
from fedmeadow.common.modalities.settings import Normalisation

_FIXED_SIZE = 224  # of torchvision's transformers


class Library(Protocol):
    """A library of models with published weights."""

    def module(self, name: str, spec: ImageSpec, outputs: int) -> nn.Module:
        """Return a model with random weights, which ends in a linear head."""

    def normalisation(self, name: str) -> Normalisation:
        """Return what the published weights expect. Nothing is downloaded."""

    def download(self, name: str, spec: ImageSpec) -> Mapping[str, Tensor]:
        """Return the published weights."""


class _Timm:
    def module(self, name: str, spec: ImageSpec, outputs: int) -> nn.Module:
        """timm's own heads may be convolutions or come in pairs, so only its features serve."""
        self._timm(name)
        try:
            body = self._create(name, spec, pretrained=False)
            with torch.no_grad():
                blank = torch.zeros(2, spec.channels, spec.image_size, spec.image_size)
                _, features = body.eval()(blank).shape
        except Exception as error:
            raise InputError(
                f"model.name = 'timm:{name}' cannot be used at data.image-size = "
                f"{spec.image_size}: {explain(error)}"
            ) from error
        return nn.Sequential(OrderedDict(body=body, fc=nn.Linear(features, outputs)))

    def normalisation(self, name: str) -> Normalisation:
        timm = self._timm(name)
        try:
            published = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
        except RuntimeError:
            known = timm.list_pretrained(f"{name.split('.')[0]}.*")
            raise InputError(
                f"model.name: timm has no weights '{name}'. {suggest(name, known) if known else ''}"
            ) from None
        return list(published.mean), list(published.std)

    def download(self, name: str, spec: ImageSpec) -> Mapping[str, Tensor]:
        return self._create(name, spec, pretrained=True).state_dict()

    def _create(self, name: str, spec: ImageSpec, pretrained: bool) -> nn.Module:
        create = self._timm(name).create_model
        settings = {"pretrained": pretrained, "num_classes": 0, "in_chans": spec.channels}
        try:
            body: nn.Module = create(name, img_size=spec.image_size, **settings)
        except TypeError:  # most convolutional models take any size, and not this keyword
            body = create(name, **settings)
        return body

    def _timm(self, name: str) -> Any:
        timm = import_extra("timm", "timm", f"timm:{name}")
        if not timm.is_model(name):
            near = suggest(name, timm.list_models(f"{name[:3]}*")[:200] or ["resnet18"])
            raise InputError(f"model.name: timm has no model '{name}'. {near}")
        return timm


class _Torchvision:
    """A name may end in that of its weights, as in resnet50.IMAGENET1K_V1."""

    def module(self, name: str, spec: ImageSpec, outputs: int) -> nn.Module:
        models = self._models(name)
        plain = name.partition(".")[0]
        module: nn.Module = models.get_model(plain, num_classes=outputs)
        if hasattr(module, "aux_logits"):
            raise InputError(f"model.name: torchvision's {plain} has several heads. Take timm's.")
        if plain.startswith(("vit_", "maxvit_")) and spec.image_size != _FIXED_SIZE:
            raise InputError(
                f"model.name = 'torchvision:{name}' takes only data.image-size = {_FIXED_SIZE}, "
                f"not {spec.image_size}. Set that, or take timm's, which fits other sizes."
            )
        return module

    def normalisation(self, name: str) -> Normalisation:
        transform = self._weights(name).transforms()
        return list(transform.mean), list(transform.std)

    def download(self, name: str, spec: ImageSpec) -> Mapping[str, Tensor]:
        state: Mapping[str, Tensor] = self._weights(name).get_state_dict(
            progress=False, check_hash=True, weights_only=True
        )
        return {_current_name(key): tensor for key, tensor in state.items()}

    def _weights(self, name: str) -> Any:
        plain, _, tag = name.partition(".")
        published = self._models(name).get_model_weights(plain).__members__
        tag = tag.upper() or "DEFAULT"
        if tag not in published:
            raise InputError(
                f"model.name: torchvision has no weights '{name}'. It has: {', '.join(published)}."
            )
        return published[tag]

    def _models(self, name: str) -> Any:
        from torchvision import models  # seconds to import

        plain = name.partition(".")[0]
        known = models.list_models(models)
        if plain not in known:
            raise InputError(
                f"model.name: torchvision has no model '{plain}'. {suggest(plain, known)}"
            )
        return models


def _current_name(key: str) -> str:
    """The files of DenseNet and of the first ViTs are older than their layers' names."""
    key = re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", key)
    return key.replace(".mlp.linear_1.", ".mlp.0.").replace(".mlp.linear_2.", ".mlp.3.")


LIBRARIES: dict[str, Library] = {"timm": _Timm(), "torchvision": _Torchvision()}
