"""The one training loop. Methods change it through a `Plan`; none copies it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain

import torch
from torch import Tensor

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import seeded
from fedmeadow.common.inputs.examples import Examples, Values
from fedmeadow.common.models.classifier import Classifier, trainable
from fedmeadow.common.models.modes import batch_norms
from fedmeadow.common.training.cuda_graphs import recording_for
from fedmeadow.common.training.plan import Groups, Plan, Trained
from fedmeadow.common.training.step import EagerStep

Trainer = Callable[[Classifier, Examples, Plan], Trained]
MakeStep = Callable[[Classifier, Plan, Groups, torch.device], EagerStep]
Batches = Iterator[tuple[Values, Tensor]]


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


def train(model: Classifier, examples: Examples, plan: Plan) -> Trained:
    """Run a fresh optimiser over `examples`. No step waits for the device."""
    return train_with(EagerStep, batches(model, examples, plan), model, examples, plan)


def train_with(
    make_step: MakeStep, drawn: Batches, model: Classifier, examples: Examples, plan: Plan
) -> Trained:
    """As `train`, with the two things that DP-SGD replaces."""
    settings = plan.settings
    device = examples.device
    groups = plan.groups or [trainable(model)]
    total = torch.zeros((), device=device)
    steps = 0
    set_modes(model, examples, settings)
    with seeded(plan.seed, device), _training_only(model, groups):
        recording = recording_for(model, plan, device)
        step = recording or make_step(model, plan, groups, device)
        with recording.serving(plan) if recording else nullcontext():
            for inputs, labels in drawn:
                total += step(inputs, labels)
                steps += 1
    return Trained(total / max(steps, 1), steps, settings.momentum, settings.optimiser)


def set_modes(model: Classifier, examples: Examples, settings: Train) -> None:
    model.train()
    if model.backbone_is_frozen:
        model.backbone.eval()
    # One example has no batch statistics; the running ones stand in.
    if settings.freeze_norm or min(len(examples), settings.batch_size) == 1:
        for norm in batch_norms(model).values():
            norm.eval()


def batches(model: Classifier, examples: Examples, plan: Plan) -> Batches:
    """Shuffled batches. Draws are made on the CPU, so every device sees the same ones."""
    kind = model.inputs
    generator = torch.Generator().manual_seed(plan.seed)
    device = examples.device
    count = len(examples)
    size = plan.settings.batch_size
    policy = plan.augmentation
    starts = list(range(0, count, size))
    if len(starts) > 1 and count % size == 1 and batch_norms(model):
        starts.pop()  # BatchNorm cannot train on a last batch of one
    for _ in range(plan.settings.epochs):
        order = torch.randperm(count, generator=generator).to(device)
        draws = (
            kind.draw_augmentation(policy, count, generator).to(device) if plan.augment else None
        )
        for start, stop in zip(starts, [*starts[1:], count], strict=False):
            inputs, labels = examples.take(order[start:stop])
            if draws is not None:
                inputs = kind.augment(policy, inputs, draws[start:stop])
            yield inputs, labels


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
