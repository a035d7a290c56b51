"""The method `alignment`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedmeadow.common.arrays import Arrays, Layout, Role, dot, nest, unnest
from fedmeadow.common.config.table import Table
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import BACKBONE, Classifier, to_arrays
from fedmeadow.common.models.examples import Examples
from fedmeadow.strategies.components.heterogeneity import some_examples, twin
from fedmeadow.strategies.components.static_norm import (
    STATISTICS,
    norm_sums,
    with_pooled_statistics,
)
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.roles import Instrument, policy_of
from fedmeadow.strategies.contract.views import Clients, Local, Outcome, Round

AGREEMENT = "sign agreement"  # the question that `agreement_with` answers
EACH = "each"  # given with a question: the examples that each client measures on
_EARLIER = "earlier/"
_BATCH = 16
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def convolutions(model: Classifier) -> dict[str, Convolution]:
    """Return the backbone's convolutions, by name."""
    return {name: m for name, m in model.backbone.named_modules() if isinstance(m, Convolution)}


@contextmanager
def _recording_signs(model: Classifier) -> Iterator[list[tuple[str, Tensor]]]:
    """Yield a list of each convolution's signs, taken before a ReLU can overwrite them."""
    signs: list[tuple[str, Tensor]] = []

    def record(name: str, _layer: nn.Module, _input: object, output: Tensor) -> None:
        signs.append((name, output.sign().to(torch.int8)))

    with ExitStack() as hooks:
        for name, layer in convolutions(model).items():
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        yield signs


@torch.no_grad()
def agreement_sums(earlier: Classifier, final: Classifier, batches: Iterable[Any]) -> Arrays:
    """Return two rows a layer: each filter's sum of sign(z_t) * sign(z_T), and its terms."""
    sums = {
        name: torch.zeros(2, layer.out_channels, dtype=torch.int64, device=layer.weight.device)
        for name, layer in convolutions(final).items()
    }
    for batch in batches:
        with _recording_signs(earlier) as before:
            earlier.eval().features(batch)
        with _recording_signs(final) as after:
            final.eval().features(batch)
        for (name, first), (_, last) in zip(before, after, strict=True):
            sums[name][0] += (first * last).flatten(2).sum((0, 2), dtype=torch.int64)
            sums[name][1] += first[:, 0].numel()
    return to_arrays(sums)


def agreement_with(final: Classifier, given: Arrays, batches: Iterable[Any]) -> Arrays:
    """Return the answer to `AGREEMENT`, whose `given` arrays hold the earlier backbone."""
    earlier = twin(final, final.arrays() | unnest(_EARLIER, given))
    return agreement_sums(earlier, final, batches)


def summarise(sums: Arrays) -> dict[str, Any]:
    """Return the share of misaligned filters, in all and by layer, and the mean agreement."""
    agreement, terms = np.concatenate(list(sums.values()), axis=1)
    return {
        "misaligned": float((agreement < 0).mean()),
        "agreement": float((agreement / terms.clip(min=1)).mean()),
        "layers": {name: float((layer[0] < 0).mean()) for name, layer in sums.items()},
    }


def relative_movement(start: Arrays, end: Arrays, layout: Layout) -> float:
    """Return ||w_T - w_t|| / ||w_t|| over the backbone. What barely moves stays aligned."""
    weights = layout.select(start, Role.TRAINABLE, Role.FROZEN)
    names = sorted(name for name in weights if name.startswith(BACKBONE))
    before = np.concatenate([start[name].ravel() for name in names], dtype=float)
    after = np.concatenate([end[name].ravel() for name in names], dtype=float)
    return math.sqrt(dot(after - before, after - before) / max(dot(before, before), 1e-30))


class Alignment(Instrument):
    """Filter alignment (arXiv 2502.08024): how many filters start against their final direction.

    The last model stands in for the true signal, so the share can only be found afterwards.
    """

    name = "alignment"
    declares = Declaration(
        why_not_private="it measures each client's data without noise",
        finish_options=("examples",),
        needs_trained_backbone="frozen filters are aligned by definition",
    )

    class Options(Table):
        snapshots: int = Field(4, ge=1, le=100)
        """Rounds to measure, evenly spaced from 0. Each keeps a copy of the model in the
        checkpoint."""
        examples: int = Field(256, ge=1)
        """Training images to measure on, shared evenly among the clients."""

    options: Options

    def begin(self, model: Arrays) -> Arrays:
        spec = self.federation.spec
        if not convolutions(self.federation.build(spec)):
            raise InputError(
                f"'alignment' measures convolutions, and {spec.architecture} has none."
            )
        self.state = nest("0/", model)
        return model

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        if round_.number in self._rounds:
            self.state |= nest(f"{round_.number}/", model)
        return model

    def answer(self, question: str, local: Local) -> Arrays:
        images, labels = some_examples(local, int(local.received[EACH]))
        if question == STATISTICS:
            return norm_sums(replace(local, examples=Examples(images, labels)))
        return agreement_with(local.model, local.received, images.split(_BATCH))

    def measure(self, outcome: Outcome, clients: Clients) -> dict[str, Any]:
        blank = self.federation.build(self.spec)
        layers = convolutions(blank)
        shapes = {name: (2, layer.out_channels) for name, layer in layers.items()}
        count = math.ceil(self.options.examples / clients.size())
        each = {EACH: np.array(count)}
        final = self._refitted(outcome.trained, clients, count)
        rounds = []
        layout = blank.backbone_layout
        # An extended run has the snapshots that its shorter plan took, too.
        for number in sorted({int(name.partition("/")[0]) for name in self.state}):
            snapshot = outcome.serve(unnest(f"{number}/", self.state))
            earlier = self._refitted(snapshot, clients, count)
            backbone = nest(_EARLIER + BACKBONE, unnest(BACKBONE, earlier))
            sums = clients.total(AGREEMENT, final, {**shapes}, backbone | each)
            rounds.append(
                {"round": number, "movement": relative_movement(earlier, final, layout)}
                | summarise({name: sums[name] for name in shapes})
            )
        return {"rounds": rounds}

    def _refitted(self, model: Arrays, clients: Clients, count: int) -> Arrays:
        """Return the model with BatchNorm's statistics pooled anew from the clients.

        Early running statistics lag behind the data, which alone would flip some filters. A
        sub-model policy has refitted them already, and frozen ones are the same in every round.
        """
        if self.federation.experiment.train.freeze_norm or policy_of(self.companions):
            return model
        return with_pooled_statistics(model, clients, {EACH: np.array(max(count, _BATCH))})

    @property
    def _rounds(self) -> list[int]:
        count = self.options.snapshots
        rounds = self.federation.experiment.rounds
        return sorted({place * rounds // count for place in range(count)})
