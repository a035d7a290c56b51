"""The method `fedetf`."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.config.table import Table
from fedmeadow.common.device import seeded
from fedmeadow.common.models.classifier import HEAD, Classifier, to_arrays
from fedmeadow.common.models.heads import FrameHead
from fedmeadow.common.seeds import derive_seed
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Plan, Trained
from fedmeadow.strategies.algorithms.prior import Prior
from fedmeadow.strategies.components.heads.frames import simplex
from fedmeadow.strategies.components.heads.head_tools import (
    head_inputs,
    linear_head,
    log_counts,
    with_head,
)
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.roles import FitsSubModels
from fedmeadow.strategies.contract.sub_model import Indices
from fedmeadow.strategies.contract.views import Local, Proceed, Release, count_classes


def dot_regression(cosines: Tensor, labels: Tensor) -> Tensor:
    """Pull each cosine with the true class to 1. Every class in the batch weighs the same."""
    counts = count_classes(labels, cosines.shape[1])
    errors = (cosines.gather(1, labels[:, None])[:, 0] - 1).square()
    return (errors / counts[labels]).sum() / (2 * (counts > 0).sum())


class FedETF(FitsSubModels):
    """FedETF (Li et al., 2023): a frozen simplex for a classifier, under balanced softmax.

    `loss = "dr"` is the dot-regression variant that FedLoGe's authors run under the same name.
    """

    name = "fedetf"
    declares = Declaration(
        why_not_private="it needs counts of classes, which are withheld",
        needs_one_architecture=True,
        balances=True,
        finish_options=("cycles",),
    )
    slots = frozenset({Slot.HEAD, Slot.OFFSET, Slot.PERSONAL})

    class Options(Table):
        loss: Literal["balanced", "dr"] = "balanced"
        """Balanced softmax, or dot regression."""
        cycles: int = Field(20, ge=0)
        """Cycles of personalisation."""

    options: Options

    def __init__(self, options: Table | None = None) -> None:
        super().__init__(options)
        if self.options.loss == "dr":
            self.slots |= {Slot.LOSS}

    @property
    def personalises(self) -> bool:
        return self.options.loss == "balanced"

    def objects_to(self, other: Part) -> str | None:
        if self.options.loss == "dr" and isinstance(other, Prior):
            return "the dr loss gives cosines, which log counts would swamp"
        if getattr(other.options, "masked_loss", False):
            return "the masked loss spares rows of a linear head, and a frame has none to train"
        return None

    def window(self, indices: Indices) -> Indices:
        classes, features = indices[f"{HEAD}weight"]
        head: dict[str, tuple[Array, ...]] = {"temperature": (np.arange(1),)}
        if self.options.loss == "balanced":
            head |= {"inner.weight": (classes, features), "inner.bias": (classes,)}
            head["frame"] = (classes, classes)
        else:
            names = ("weight", "bias", "running_mean", "running_var")
            head |= {f"inner.{name}": (features,) for name in names}
            head |= {"frame": (classes, features), "inner.num_batches_tracked": ()}
        backbone = {name: kept for name, kept in indices.items() if not name.startswith(HEAD)}
        return backbone | {HEAD + name: kept for name, kept in head.items()}

    def begin(self, model: Arrays) -> Arrays:
        classes, width = linear_head(self.name, model)["weight"].shape
        with seeded(self.seed):
            head = FrameHead(classes, width, projected=self.options.loss == "balanced")
            head.frame.copy_(simplex(classes, head.frame.shape[1], torch.default_generator))
        return with_head(model, to_arrays(head.state_dict()))

    def train(self, local: Local, proceed: Proceed) -> Trained:
        if self.options.loss == "dr":
            local.plan.criterion = dot_regression
        else:
            local.plan.offset = log_counts(local)
        return proceed()

    def personalise(self, local: Local, release: Release) -> None:
        """Train one more round, and then the frame and the projection in turns."""
        model = local.model.adopt(release.trained)
        plan = local.plan
        self.train(local, lambda: train(model, local.examples, plan))
        head = model.head
        assert isinstance(head, FrameHead)
        head.frame.requires_grad_()
        alone = Classifier.on_features(head)
        features = head_inputs(local)
        for cycle in range(self.options.cycles):
            for group, lr in (([head.frame], 0.1), (list(head.inner.parameters()), 0.05)):
                settings = plan.settings.changed(
                    epochs=3, steps=0, optimiser="sgd", lr=lr, precision="fp32"
                )
                seed = derive_seed(plan.seed, cycle)
                train(alone, features, Plan(settings, seed, groups=[group]))
