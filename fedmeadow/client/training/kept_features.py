"""Hands the methods training examples that know their features, while the backbone stays."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fedmeadow.client.scoring.features import KEPT_BYTES, Clients, feature_width
from fedmeadow.client.worker import Worker
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import has_outside_part


def keeps_backbone(model: Classifier, parts: Iterable[Part], trains: bool = True) -> bool:
    """Say whether the backbone stays as it arrived. A user's own method may do anything to it."""
    method = "+".join(part.name for part in parts)
    return (model.backbone_is_frozen or not trains) and not has_outside_part(method)


def with_features(
    worker: Worker, model: Classifier, arrays: Arrays, owners: Clients, examples: Examples
) -> Examples:
    """Return the training examples of the `owners` with the features of a model of these arrays.

    Features that could never be kept are left out, and so computed batch by batch. So are those of
    a run of release 0.3, which resumes to the weights that it would have had.
    """
    size = len(examples) * feature_width(model) * torch.float32.itemsize
    if worker.as_0_3 or not 0 < size <= KEPT_BYTES:
        return examples

    @cache
    def features() -> Tensor:
        return worker.features.of(model, arrays).of(owners, "train")

    return replace(examples, features=features)
