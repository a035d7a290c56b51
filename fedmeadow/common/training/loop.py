"""The one training loop. Methods change it through a `Plan`; none copies it."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import pick_precision, seeded
from fedmeadow.common.inputs.examples import Examples, crop_flip, draw_crop_flips
from fedmeadow.common.models.classifier import Classifier, trainable
from fedmeadow.common.models.modes import batch_norms
from fedmeadow.common.training.cuda_graphs import Recording
from fedmeadow.common.training.sgd import Sgd

# The names under which clients report what `train` returns.
TRAIN_LOSS = "train_loss"
EFFECTIVE_STEPS = "effective-steps"

Groups = list[list[nn.Parameter]]


@dataclass(frozen=True)
class Batch:
    """One forward pass, as loss terms see it."""

    inputs: Tensor
    labels: Tensor
    features: Tensor
    logits: Tensor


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
    # Added to the logits for the task loss alone.
    offset: Tensor | None = None
    criterion: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    # Added to the task loss, but left out of the loss that is reported.
    terms: list[Callable[[Batch], Tensor]] = field(default_factory=list)
    # Called between backward and step, to edit gradients in place.
    corrections: list[Callable[[], None]] = field(default_factory=list)


@dataclass(frozen=True)
class Trained:
    loss: Tensor  # the mean task loss of all steps, still on the device
    steps: int
    momentum: float

    @property
    def effective_steps(self) -> float:
        """How many plain steps a constant gradient would need to move as far."""
        rho = self.momentum
        return (self.steps - rho * (1 - rho**self.steps) / (1 - rho)) / (1 - rho)


def learning_rate(settings: Train, round_number: int, rounds: int) -> float:
    """The clients' rate in a round, counted from 1."""
    done = round_number - 1
    match settings.schedule:
        case "cosine":
            return settings.lr * (1 + math.cos(math.pi * done / max(rounds, round_number))) / 2
        case "exponential":
            return settings.lr * settings.decay**done
        case "step":
            return settings.lr * 0.1 ** sum(done >= last for last in settings.milestones)
        case "constant":
            return settings.lr


def pull_towards(
    weights: list[nn.Parameter], anchors: list[Tensor], strength: float
) -> Callable[[], None]:
    """The gradient of (strength / 2) * ||weights - anchors||^2, as a correction."""

    def correct() -> None:
        for weight, anchor in zip(weights, anchors, strict=True):
            if weight.grad is not None:
                weight.grad.add_(weight - anchor, alpha=strength)

    return correct


def train(model: Classifier, examples: Examples, plan: Plan) -> Trained:
    """Run a fresh SGD over `examples`. No step waits for the device."""
    settings, device = plan.settings, examples.device
    groups = plan.groups or [trainable(model)]
    norms = batch_norms(model).values()
    total, steps = torch.zeros((), device=device), 0

    model.train()
    # One example has no batch statistics; the running ones stand in.
    if settings.freeze_norm or min(len(examples), settings.batch_size) == 1:
        for norm in norms:
            norm.eval()
    with seeded(plan.seed, device), _training_only(model, groups):
        choose = _recorded_step if settings.cuda_graphs and _can_replay(model, plan) else Step
        step = choose(model, plan, groups, device)
        for batch in _batches(examples, plan, join_last=bool(norms)):
            total += step(batch)
            steps += 1
    return Trained(total / max(steps, 1), steps, settings.momentum)


class Step:
    """One batch: forward, the plan's loss, backward, its corrections, and SGD."""

    def __init__(self, model: Classifier, plan: Plan, groups: Groups, device: torch.device) -> None:
        self.model, self.plan, self._groups = model, plan, groups
        self._precision = pick_precision(plan.settings.precision, device)
        self.optimiser = Sgd(list(chain(*groups)), plan.settings, self._precision == "fp16")

    def __call__(self, batch: Examples) -> Tensor:
        """Returns the task loss."""
        plan = self.plan
        with _autocast(batch.device, self._precision):
            features = self.model.features(batch.inputs)
            logits = (plan.classify or self.model.classify)(features).float()
            shifted = logits if plan.offset is None else logits + plan.offset
            loss = task_loss = plan.criterion(shifted, batch.labels)
            for term in plan.terms:
                loss = loss + term(Batch(batch.inputs, batch.labels, features, logits))
        self.optimiser.backward(loss)
        for correct in plan.corrections:
            with torch.no_grad():
                correct()
        if plan.settings.clip:
            for group in self._groups:
                nn.utils.clip_grad_norm_(group, plan.settings.clip)
        self.optimiser.descend()
        return task_loss.detach()


def _can_replay(model: Classifier, plan: Plan) -> bool:
    """A graph serves many clients, so nothing in it may belong to one, apart from the offset."""
    own_code = plan.terms or plan.corrections or plan.classify or plan.criterion != F.cross_entropy
    hooked = any(module._forward_hooks for module in model.modules())
    finished = model.power is not None or model.offset is not None
    on_cuda = next(model.parameters()).is_cuda
    return on_cuda and plan.settings.precision != "fp16" and not (own_code or hooked or finished)


def _recorded_step(
    model: Classifier, plan: Plan, groups: Groups, device: torch.device
) -> Callable[[Examples], Tensor]:
    """The model's recorded step if it still fits, reset to the state of a fresh one."""
    places = [
        [tensor.data_ptr() for tensor in own] for own in (*groups, model.state_dict().values())
    ]
    key = plan.settings, plan.offset is None, places, [one.training for one in model.modules()]
    if model.recording.key != key:
        own = replace(plan, offset=None if plan.offset is None else plan.offset.clone())
        model.recording = Recording(key, Step(model, own, groups, device))
    step = cast(Step, model.recording.step)
    if step.plan.offset is not None and plan.offset is not None:
        step.plan.offset.copy_(plan.offset)
    if momenta := [one for one in step.optimiser.momenta if one is not None]:
        torch._foreach_zero_(momenta)
    return model.recording


def _batches(examples: Examples, plan: Plan, join_last: bool) -> Iterator[Examples]:
    """Shuffled batches. Draws are made on the CPU, so every device sees the same ones."""
    generator = torch.Generator().manual_seed(plan.seed)
    count, size = len(examples), plan.settings.batch_size
    starts = list(range(0, count, size))
    if join_last and len(starts) > 1 and count % size == 1:
        starts.pop()  # BatchNorm cannot train on a last batch of one
    for _ in range(plan.settings.epochs):
        order = torch.randperm(count, generator=generator).to(examples.device)
        draws = draw_crop_flips(count, generator).to(examples.device) if plan.augment else None
        for start, stop in zip(starts, [*starts[1:], count], strict=False):
            index = order[start:stop]
            inputs = examples.inputs.index_select(0, index)
            if draws is not None:
                inputs = crop_flip(inputs, draws[start:stop])
            yield Examples(inputs, examples.labels[index])


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


@contextmanager
def _training_only(model: Classifier, groups: Groups) -> Iterator[None]:
    """Spare the backward pass the parameters that the plan leaves out."""
    chosen = {id(parameter) for parameter in chain(*groups)}
    idle = [parameter for parameter in trainable(model) if id(parameter) not in chosen]
    for parameter in idle:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in idle:
            parameter.requires_grad_(True)
