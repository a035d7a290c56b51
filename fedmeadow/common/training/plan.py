"""The plan of one client's training, which methods fill in.

Our methods add only data to it: pure functions, and the named tensors of one client that those
take. So an executor can record a step once and copy each client's tensors in. A closure works as
well, but only in the eager step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.config.data_table import Augmentation
from fedmeadow.common.config.settings import Train
from fedmeadow.common.errors import ExperimentError

# The names under which clients report what `train` returns.
TRAIN_LOSS = "train_loss"
EFFECTIVE_STEPS = "effective-steps"

Groups = list[list[nn.Parameter]]
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """One forward pass, as loss terms see it."""

    inputs: Tensor
    labels: Tensor
    features: Tensor
    logits: Tensor
    parameters: Tensors = field(default_factory=dict)  # the model's and the plan's, by name
    offset: Tensor | None = None  # the plan's, which `logits` do not include


@dataclass(frozen=True)
class Term:
    """A loss term, which is computed as `function(parameters, batch, tensors)`."""

    function: Callable[[Tensors, Batch, Tensors], Tensor]
    tensors: Tensors = field(default_factory=dict)

    def __call__(self, batch: Batch) -> Tensor:
        return self.function(batch.parameters, batch, self.tensors)


@dataclass(eq=False)
class GradientTerm:
    """Adds `weight * function(parameter, tensor)` to the gradient of each parameter in `tensors`.

    For a penalty with a known gradient, this spares the backward pass through it. Once its plan is
    bound to a model, it can be called like any other correction.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    tensors: Tensors
    weight: float = 1.0
    reached: set[str] = field(default_factory=set, init=False)  # the parameters with a gradient
    _parameters: Tensors = field(default_factory=dict, init=False, repr=False)

    def bind(self, parameters: Tensors) -> None:
        """Take the parameters, by name, whose gradients this term corrects."""
        self._parameters = parameters

    @torch.no_grad()
    def __call__(self) -> None:
        if not self.reached and not self.tensors.keys() <= self._parameters.keys():
            unknown = min(self.tensors.keys() - self._parameters.keys())
            raise ExperimentError(
                f"A GradientTerm names '{unknown}', which is no parameter. Use the names of "
                "`local.model.named_parameters()`."
            )
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                self.reached.add(name)
                tensor = self.tensors.get(name)
                if tensor is not None:
                    parameter.grad.add_(self.function(parameter, tensor), alpha=self.weight)


@dataclass(frozen=True)
class FixedHead:
    """A linear classifier that is not trained, for `Plan.classify`."""

    weight: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        # A user's own loop may move its model after the plan was made.
        return F.linear(features, self.weight.to(features.device, features.dtype))


@dataclass(frozen=True)
class WeightedLoss:
    """Cross-entropy with a weight for each class, for `Plan.criterion`."""

    weight: Tensor

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, self.weight)


@dataclass(frozen=True)
class MixedIn:
    """Further examples, of which `count` are drawn for each batch and follow the client's own.

    Attributes:
        inputs: In the form of the client's own, and on its device, as are the labels.
        chances: Each row's weight in the draw, on the CPU.
    """

    inputs: Tensor
    labels: Tensor
    chances: Tensor
    count: int


@dataclass
class Plan:
    """What to train and on which loss. By default: the whole model on cross-entropy."""

    settings: Train
    seed: int
    augment: bool = False
    # The parameters to train. Each group's gradient is clipped on its own.
    groups: Groups = field(default_factory=list)
    # Features to logits, in place of the model's head.
    classify: Callable[[Tensor], Tensor] | None = None
    # The task loss is criterion((logits + offset) * mask, labels).
    offset: Tensor | None = None
    criterion: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    # Added to the task loss, but left out of the loss that is reported.
    terms: list[Callable[[Batch], Tensor]] = field(default_factory=list)
    # Applied between backward and step. A plain function edits gradients in place.
    corrections: list[Callable[[], None]] = field(default_factory=list)
    mask: Tensor | None = None
    # Parameters beside the model's, such as a private head. They train if they are in `groups`.
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    augmentation: Augmentation = "crop-flip"  # the one to apply, if `augment` is set
    mixed_in: MixedIn | None = None
    # Above 0, a step's gradient is taken this far up the batch's own gradient, as in SAM.
    ascent: float = 0.0

    def bind(self, model: nn.Module) -> Tensors:
        """Tell the gradient terms the parameters by name, and return those."""
        named = model.named_parameters() if self.terms or self.corrections else ()
        parameters = dict(named) | self.parameters
        for correction in self.corrections:
            if isinstance(correction, GradientTerm):
                correction.bind(parameters)
        return parameters


@dataclass(frozen=True)
class Trained:
    """What one call of the training loop reports."""

    loss: Tensor  # the mean task loss of all steps, still on the device
    steps: int
    momentum: float
    optimiser: str = "sgd"

    @classmethod
    def of(cls, loss_total: Tensor, steps: int, settings: Train) -> Self:
        """Return the report of that many steps, whose task losses add up to `loss_total`."""
        return cls(loss_total / max(steps, 1), steps, settings.momentum, settings.optimiser)

    @property
    def effective_steps(self) -> float:
        """The steps of plain SGD that a constant gradient would need to move as far."""
        if self.optimiser != "sgd":
            raise ExperimentError(
                f"Effective steps are defined for SGD, and not for {self.optimiser}."
            )
        rho = self.momentum
        return (self.steps - rho * (1 - rho**self.steps) / (1 - rho)) / (1 - rho)


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """Return copies of the model's trainable parameters, by name."""
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def pull_towards(anchors: Tensors, strength: float) -> GradientTerm:
    """Return the correction that adds (strength / 2) * |parameters - anchors|^2 to the loss."""
    return GradientTerm(torch.sub, anchors, strength)
