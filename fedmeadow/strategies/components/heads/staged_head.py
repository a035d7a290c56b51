"""What `model.features` means for a closed-form head: which features it reads, on which scale."""

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays, unnest
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import HEAD, STAGES
from fedmeadow.common.models.heads import as_linear
from fedmeadow.common.models.spec import ModelSpec, wants_stages
from fedmeadow.common.models.stages import Stage, find_stages, stages_from_array, stages_to_array
from fedmeadow.strategies.components.heads.head_tools import with_head
from fedmeadow.strategies.contract.federation_info import FederationInfo

_DEAD = 1e-9  # the mean variance of a stage that tells nothing


def chosen_stages(federation: FederationInfo, variant: ModelSpec | None) -> tuple[Stage, ...]:
    """Return the earlier stages that `model.features` chooses in the model or a variant of it."""
    experiment = federation.experiment
    if not (federation.can_transform and wants_stages(experiment)):
        return ()
    model = build_model(variant or federation.spec)
    stages = find_stages(model.backbone, model.preprocessing(model.inputs.probes()))
    if not stages and experiment.model.features == "stages":
        raise InputError(
            f"model.features = \"stages\" finds no earlier stage in '{model.spec.architecture}'. "
            "It needs a network for images whose nn.Conv2d layers take maps of several sizes. "
            "Leave that out."
        )
    return stages


def with_stages(model: Arrays, stages: tuple[Stage, ...]) -> Arrays:
    """Return the model with a head that reads these stages too, and gives them no weight yet."""
    if not stages:
        return model
    head = as_linear(unnest(HEAD, model))
    added = sum(stage.width for stage in stages)
    head["weight"] = np.pad(head["weight"], ((0, 0), (0, added)))
    return with_head(model, head) | {STAGES: stages_to_array(stages)}


def stage_widths(model: Arrays) -> tuple[int, ...]:
    """Return the number of features that the model's head reads of each earlier stage."""
    if STAGES not in model:
        return ()
    return tuple(stage.width for stage in stages_from_array(model[STAGES]))


def stage_scales(variances: Tensor, widths: tuple[int, ...]) -> Tensor:
    """Return the factor for each feature that gives its stage the mean variance of the last one.

    Stages may differ in scale by any factor, and one penalty for all would silence the faint ones.
    """
    last, *earlier = variances.split([len(variances) - sum(widths), *widths])
    scales = [torch.ones_like(last)]
    for stage in earlier:
        scale = 1.0
        if min(last.mean(), stage.mean()) > _DEAD:
            scale = float((last.mean() / stage.mean()).sqrt())
        scales.append(torch.full_like(stage, scale))
    return torch.cat(scales)
