"""Any model of timm, under a plain linear head."""

from collections import OrderedDict

import torch
from torch import nn

from fedmeadow.common.errors import InputError, explain, import_extra, suggest
from fedmeadow.common.models.spec import ModelSpec


def timm_module(spec: ModelSpec) -> nn.Module:
    """timm's own heads may be convolutions or come in pairs, so only its pooled features serve."""
    timm, name = import_extra("timm", "timm", spec.architecture), spec.architecture.split(":")[1]
    if not timm.is_model(name):
        near = suggest(name, timm.list_models(f"{name[:3]}*")[:200] or ["resnet18"])
        raise InputError(f"model.name: timm has no model '{name}'. {near}")
    settings = {"pretrained": False, "num_classes": 0, "in_chans": spec.channels}
    try:
        try:
            body = timm.create_model(name, img_size=spec.image_size, **settings)
        except TypeError:  # most convolutional models take any size, and not this keyword
            body = timm.create_model(name, **settings)
        with torch.no_grad():
            blank = torch.zeros(2, spec.channels, spec.image_size, spec.image_size)
            _, features = body.eval()(blank).shape
    except Exception as error:
        raise InputError(
            f"model.name = '{spec.architecture}' cannot be used at data.image-size = "
            f"{spec.image_size}: {explain(error)}"
        ) from error
    return nn.Sequential(OrderedDict(body=body, fc=nn.Linear(features, len(spec.classes))))
