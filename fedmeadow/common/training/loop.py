"""The one training loop. Methods change it through a `Plan`; none copies it."""

import math
from collections.abc import Callable

import torch

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import seeded
from fedmeadow.common.models.classifier import Classifier, trainable
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.batches import Batches, batches
from fedmeadow.common.training.fast.cuda_graphs import recording_for
from fedmeadow.common.training.fast.side_by_side import Trainee, train_side_by_side
from fedmeadow.common.training.fast.winograd import WinogradStep, wants_winograd
from fedmeadow.common.training.head_alone import past_the_backbone
from fedmeadow.common.training.plan import Groups, Plan, Trained
from fedmeadow.common.training.step import EagerStep, set_modes, training_only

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
    model, examples = past_the_backbone(model, examples, plan)
    recording = recording_for(model, examples, plan)
    if recording:
        trainee = Trainee(recording, examples, plan)
        train_side_by_side([trainee])
        return trainee.result()
    make_step = WinogradStep if wants_winograd(plan.settings, examples.device) else EagerStep
    return train_with(make_step, batches(model, examples, plan), model, examples, plan)


def train_with(
    make_step: MakeStep, drawn: Batches, model: Classifier, examples: Examples, plan: Plan
) -> Trained:
    """Train eagerly, with a given kind of step and source of batches, which DP-SGD replaces."""
    device = examples.device
    groups = plan.groups or [trainable(model)]
    total = torch.zeros((), device=device)
    steps = 0
    set_modes(model, examples, plan.settings)
    with seeded(plan.seed, device), training_only(model, groups):
        step = make_step(model, plan, groups, device)
        for inputs, labels in drawn:
            total += step(inputs, labels)
            steps += 1
    return Trained.of(total, steps, plan.settings)
