"""Under a frozen backbone, a client trains the head alone, on features that are computed once."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedmeadow.client.scoring.features import KEPT_BYTES, Clients, feature_width
from fedmeadow.client.worker import Worker
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.loop import Trainer
from fedmeadow.common.training.plan import Plan, Trained
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import has_outside_part

_heads: WeakKeyDictionary[Classifier, Classifier] = WeakKeyDictionary()


def keeps_backbone(model: Classifier, parts: Iterable[Part]) -> bool:
    """Say whether the backbone stays as it arrived. A user's own method may do anything to it."""
    method = "+".join(part.name for part in parts)
    return model.backbone_is_frozen and not has_outside_part(method)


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


def on_features(trainer: Trainer, model: Classifier, examples: Examples, plan: Plan) -> Trained:
    """Train on the examples' features, unless the inputs differ from one step to the next."""
    if not examples.features or examples.varies or plan.augment or plan.mixed_in:
        return trainer(model, examples, plan)
    reduced = Examples(examples.features(), examples.labels, examples.groups)
    return trainer(_head_alone(model), reduced, plan)


def _head_alone(model: Classifier) -> Classifier:
    """Return the model without its backbone. It is kept, and with it its recorded steps."""
    if model not in _heads or _heads[model].head is not model.head:
        _heads[model] = Classifier.on_features(model.head)
    alone = _heads[model]
    alone.spec = model.spec
    alone.task = model.task
    alone.power = model.power
    alone.offset = model.offset
    return alone
