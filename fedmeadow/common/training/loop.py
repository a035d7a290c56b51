"""The one training loop. Methods change it through a `Plan`; none copies it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain

import torch

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import seeded
from fedmeadow.common.models.classifier import Classifier, trainable
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.fast.cuda_graphs import recording_for
from fedmeadow.common.training.fast.winograd import WinogradStep, wants_winograd
from fedmeadow.common.training.plan import Groups, Plan, Trained
from fedmeadow.common.training.step import Batches, EagerStep, batches, set_modes

Trainer = Callable[[Classifier, Examples, Plan], Trained]
MakeStep = Callable[[Classifier, Plan, Groups, torch.device], EagerStep]


def learning_rate(settings: Train, round_number: int, rounds: int) -> float:
    """Return the clients' learning rate in a round, which is counted from 1."""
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
    """Train the model on `examples` with a fresh optimiser. No step waits for the device."""
    make_step = WinogradStep if wants_winograd(plan.settings, examples.device) else EagerStep
    return train_with(make_step, batches(model, examples, plan), model, examples, plan)


def train_with(
    make_step: MakeStep, drawn: Batches, model: Classifier, examples: Examples, plan: Plan
) -> Trained:
    """Train with a given kind of step and source of batches, which DP-SGD replaces."""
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
