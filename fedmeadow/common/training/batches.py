"""Which examples each step trains on. All draws are made on the CPU, alike for every device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, tee

import torch
from torch import Tensor

from fedmeadow.common.device import send
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.modes import batch_norms
from fedmeadow.common.seeds import derive_seed
from fedmeadow.common.training.plan import MixedIn, Plan

Batches = Iterator[tuple[Tensor, Tensor]]

_WINDOW_VALUES = 1 << 24
_WINDOW_ROWS = 1 << 13


@dataclass(frozen=True)
class Window:
    """Batches that follow each other, gathered and augmented at once.

    Attributes:
        sizes: The rows of each batch.
        most_rows: The rows of the largest window that these settings can give.
    """

    inputs: Tensor
    labels: Tensor
    sizes: list[int]
    most_rows: int


def batches(model: Classifier, examples: Examples, plan: Plan) -> Batches:
    """Yield the inputs and the labels of each step."""
    for window in windows(model, examples, plan):
        inputs = window.inputs.split(window.sizes)
        yield from zip(inputs, window.labels.split(window.sizes), strict=True)


def windows(model: Classifier, examples: Examples, plan: Plan) -> Iterator[Window]:
    """Yield the steps' batches, as many at once as suit the device."""
    largest_batch = plan.settings.batch_size + 1 + (plan.mixed_in.count if plan.mixed_in else 0)
    count = _batches_a_window(model, examples, plan, largest_batch)
    tables = _draw(model, len(examples), plan)
    drawn, ahead = tee(iter(lambda: list(islice(tables, count)), []))
    # A stream reads ahead, so the seeds of a user's transforms have a generator of their own.
    seeds = torch.Generator().manual_seed(derive_seed(plan.seed, "transforms"))
    taken = examples.take_each((_own_positions(each, examples, plan) for each in ahead), seeds)
    for its_tables, (inputs, labels) in zip(drawn, taken, strict=True):
        table = torch.cat(its_tables)
        if plan.mixed_in:
            places = table[:, 0] - len(examples)
            inputs, labels = _with_mixed_in(inputs, labels, plan.mixed_in, places)
        if plan.augment:
            draws = send(table[:, 1:], inputs.device)
            inputs = model.inputs.augment(plan.augmentation, inputs, draws)
        yield Window(inputs, labels, list(map(len, its_tables)), count * largest_batch)


def _batches_a_window(model: Classifier, examples: Examples, plan: Plan, largest_batch: int) -> int:
    """A GPU takes as long to gather one batch as a hundred. A CPU wants it fresh in its cache."""
    if examples.device.type == "cpu" or not isinstance(examples.inputs, Tensor):
        return 1
    if plan.augment and not model.inputs.augments_each_row_alone(plan.augmentation):
        return 1
    row_values = max(math.prod(examples.inputs.shape[1:]), 1)
    return max(min(_WINDOW_VALUES // row_values, _WINDOW_ROWS) // largest_batch, 1)


def _draw(model: Classifier, count: int, plan: Plan) -> Iterator[Tensor]:
    """Yield a table for each batch. A row has an example's position, and then its augmentation.

    Positions from `count` on are those of the examples that are mixed in.
    """
    settings = plan.settings
    generator = torch.Generator().manual_seed(plan.seed)
    own_sizes = _batch_sizes(model, count, settings.batch_size)
    if not own_sizes:
        return
    steps = settings.steps or settings.epochs * len(own_sizes)
    for done in range(0, steps, len(own_sizes)):
        positions = torch.randperm(count, generator=generator)
        sizes = own_sizes
        if plan.mixed_in:
            positions = _mix_in(plan.mixed_in, positions, own_sizes, generator)
            sizes = [size + plan.mixed_in.count for size in own_sizes]
        table = positions[:, None]
        if plan.augment:
            draws = model.inputs.draw_augmentation(plan.augmentation, len(table), generator)
            table = torch.cat([table, draws.long()], dim=1)
        yield from table.split(sizes)[: steps - done]


def _batch_sizes(model: Classifier, count: int, size: int) -> list[int]:
    """Return the sizes of one epoch's batches."""
    full, rest = divmod(count, size)
    sizes = [size] * full
    if rest == 1 and full and batch_norms(model):
        sizes[-1] += 1  # BatchNorm cannot train on a last batch of one
    elif rest:
        sizes.append(rest)
    return sizes


def _mix_in(mixed: MixedIn, order: Tensor, sizes: list[int], generator: torch.Generator) -> Tensor:
    """Return an epoch's positions, with drawn ones after those of each batch."""
    drawn = torch.multinomial(mixed.chances, len(sizes) * mixed.count, True, generator=generator)
    pairs = zip(order.split(sizes), (drawn + len(order)).split(mixed.count), strict=True)
    return torch.cat([positions for pair in pairs for positions in pair])


def _own_positions(tables: list[Tensor], examples: Examples, plan: Plan) -> Tensor:
    positions = torch.cat(tables)[:, 0]
    return positions[positions < len(examples)] if plan.mixed_in else positions


def _with_mixed_in(
    inputs: Tensor, labels: Tensor, mixed: MixedIn, places: Tensor
) -> tuple[Tensor, Tensor]:
    """Put the mixed-in examples among the client's own, for which `places` are negative."""
    is_mixed_in = places >= 0
    more_inputs, more_labels = Examples(mixed.inputs, mixed.labels).take(places[is_mixed_in])
    order = send(is_mixed_in.argsort(stable=True).argsort(), labels.device)
    return torch.cat([inputs, more_inputs])[order], torch.cat([labels, more_labels])[order]
