"""The method `diagnostics`."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedmeadow.common.arrays import Array, Arrays, nest, unnest
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.config.table import Table
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.seeds import derive_rng, derive_seed
from fedmeadow.strategies.algorithms.fedloge import FRAME
from fedmeadow.strategies.components import heterogeneity
from fedmeadow.strategies.components.heads.class_floor import (
    SumsByClass,
    check_class_sizes,
    class_sizes,
    count_groups,
    reported_classes,
)
from fedmeadow.strategies.components.heads.class_statistics import (
    check_statistics,
    class_statistics,
    rounded,
    statistics_shapes,
)
from fedmeadow.strategies.components.heads.head_tools import linear_head
from fedmeadow.strategies.components.heterogeneity import some_examples, some_rows, twin
from fedmeadow.strategies.contract.composition import has_global_head
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.roles import Instrument
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import CLASS_SIZES, Clients, Local, Outcome, Round

_JUDGES = 16  # about this many clients compute CKA
_CKA_IMAGES = 64
_FEWEST_IMAGES = 8
_HEAD = "head"


def layers_of(model: Classifier) -> dict[str, nn.Module]:
    """Return the layers whose outputs CKA compares, by name."""
    return model.inputs.layers(model.backbone) | {_HEAD: model.head}


@torch.no_grad()
def layer_outputs(model: Classifier, images: Tensor) -> dict[str, Tensor]:
    """Return the output of each of `layers_of` that has a row for each example."""
    outputs: dict[str, Tensor] = {}
    count = len(images)

    def record(name: str, _layer: nn.Module, _input: object, output: Tensor) -> None:
        if len(output) == count:  # a window or a token may stand in a row of its own
            outputs[name] = output.clone()

    with ExitStack() as hooks:
        for name, layer in layers_of(model).items():
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        model(images)
    return outputs


def measured_examples(local: Local, count: int) -> Examples:
    """Return a sample of `count`, and the rest of any class of which it leaves only a few groups.

    A head's total covers all examples, so its difference from the sample's would show those few.
    """
    examples = local.examples
    picks = some_rows(local, count).to(examples.device)
    left = torch.ones_like(examples.labels, dtype=torch.bool)
    left[picks] = False
    few_left = torch.from_numpy(count_groups(examples[left], local.classes) < FLOOR)
    added = left & few_left.to(examples.device)[examples.labels]
    return examples[torch.cat([picks, added.nonzero().flatten()])]


class Diagnostics(Instrument, SumsByClass):
    """Measures of skew, domain shift, gradient diversity, head norms, features and CKA."""

    name = "diagnostics"
    declares = Declaration(
        why_not_private="it measures each client's data without noise",
        reads_models=True,
        finish_options=("cka", "examples"),
    )

    class Options(Table):
        clients: int = Field(4, ge=0, le=32)
        """Clients whose last local models are kept, for CKA and head norms."""
        examples: int = Field(1000, ge=1)
        """The most images a client measures its features on."""
        cka: Literal["auto", "on", "off"] = "auto"
        """Whether CKA is measured. `"auto"` does so only in simulation, since it shows clients each
        other's models."""

    options: Options

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        cohort = round_.cohort
        assert cohort is not None
        diversity = heterogeneity.gradient_diversity(map(cohort.deltas, cohort.names))
        if diversity is not None:
            round_.log["diversity"] = diversity
            self.state[f"diversity/{round_.number}"] = np.array([diversity, len(round_.updates)])
        # An extended run must not show the local models of its earlier last round.
        self.state = {k: v for k, v in self.state.items() if not k.startswith(("peer/", "model/"))}
        if round_.number == self.federation.experiment.rounds:
            whole = SubModel.whole(self.federation.spec, model)
            sub_models = {u.name: round_.sub_models.get(u.name, whole) for u in round_.updates}
            peers = [name for name, sub_model in sub_models.items() if sub_model.spec == self.spec]
            peers.sort(key=partial(derive_seed, self.seed))
            for place, name in enumerate(peers[: self.options.clients]):
                self.state[f"peer/{name}"] = np.array(place)
                returned = sub_models[name].cut(model | cohort.returned(name))
                self.state |= nest(f"model/{place}/", returned)
        return model

    def answer(self, question: str, local: Local) -> Arrays:
        if question == "CKA":
            return self._judge(local)
        examples = measured_examples(local, self.options.examples)
        if question == CLASS_SIZES:
            return class_sizes(local, examples)
        features = local.model.extract(examples.inputs)
        reported = reported_classes(local, examples)
        sums = class_statistics(features, examples.labels, local.classes, "diagonal", reported)
        return rounded(sums | heterogeneity.cell_sums(sums))

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        if question == "CKA":
            sums, judges = answer["cka"]
            if not ((sums >= -1e-3) & (sums <= judges + 1e-3) & (judges <= len(announced))).all():
                raise ValueError("it reports an impossible CKA")
            return
        if question == CLASS_SIZES:
            check_class_sizes(answer, announced)
            return
        if (answer["counts"] > announced.sum(0)).any():
            raise ValueError("it reports more examples than it announced")
        check_statistics(answer, "diagonal", len(announced))

    def measure(self, outcome: Outcome, clients: Clients) -> dict[str, Any]:
        classes, width = linear_head(self.name, outcome.trained)["weight"].shape
        shapes = statistics_shapes(classes, width, "diagonal") | {"cells": (2,)}
        totals = clients.total_by_class("features", outcome.trained, shapes, {}, self.floor())
        diversity = sorted((int(n), v) for n, v in unnest("diversity/", self.state).items())
        return heterogeneity.describe_labels(outcome.census) | {
            "domain_shift": heterogeneity.domain_shift(totals),
            "diversity": [
                {"round": n, "value": float(v), "clients": int(k)} for n, (v, k) in diversity
            ],
            "cka": self._cka(outcome.trained, clients),
            "heads": self._heads(outcome, clients),
            "features": self._features(totals),
        }

    def _cka(self, model: Arrays, clients: Clients) -> dict[str, float]:
        """Return each layer's mean CKA between the kept local models.

        The server has no inputs, so clients run each other's models. Real sites do so only if
        asked.
        """
        count = len(unnest("peer/", self.state))
        wanted = self.options.cka
        if count < 2 or wanted == "off" or (wanted == "auto" and self.federation.real):
            return {}
        given = nest("model/", unnest("model/", self.state))
        given["request"] = np.array([count, _JUDGES / len(clients.census())])
        layers = list(layers_of(build_model(self.spec)))
        totals = clients.total("CKA", model, {"cka": (2, len(layers))}, given)["cka"]
        return {name: float(s / n) for name, s, n in zip(layers, *totals, strict=True) if n}

    def _judge(self, local: Local) -> Arrays:
        """Return this client's CKA of each layer, and a 1 below each that it has measured."""
        layers = layers_of(local.model)
        count, chance = local.received["request"]
        sums = np.zeros((2, len(layers)))
        if len(local.examples) >= _FEWEST_IMAGES and derive_rng(local.plan.seed).random() < chance:
            images, _ = some_examples(local, _CKA_IMAGES)
            peers = (unnest(f"model/{place}/", local.received) for place in range(int(count)))
            outputs = [layer_outputs(twin(local.model, peer), images) for peer in peers]
            for place, name in enumerate(layers):
                if name in outputs[0]:
                    cka = heterogeneity.mean_cka([of_peer[name] for of_peer in outputs])
                    if cka is not None:
                        sums[:, place] = cka, 1
        return {"cka": sums}

    def _heads(self, outcome: Outcome, clients: Clients) -> list[dict[str, Any]]:
        if not has_global_head(self.companions, finished=False):
            return []
        census = clients.census()
        pooled = clients.class_counts()
        heads = [("global, trained", outcome.trained, pooled)]
        if outcome.released is not outcome.trained:
            heads.append(("global, finished", outcome.released, pooled))
        for name, place in sorted(unnest("peer/", self.state).items()):
            if name in census:
                heads.append((name, unnest(f"model/{place}/", self.state), census[name]))
        return [
            {"name": name} | heterogeneity.describe_norms(linear_head(self.name, m)["weight"], n)
            for name, m, n in heads
        ]

    def _features(self, totals: Arrays) -> list[dict[str, Any]]:
        """Return FedLoGe's plot, for the largest class and the smallest that has a variance."""
        counts = totals["counts"]
        held = sorted(np.flatnonzero(counts > 1).tolist(), key=lambda label: -counts[label])
        frame = next((part.state[FRAME] for part in self.companions if FRAME in part.state), None)
        plots = []
        for label in dict.fromkeys(held[:1] + held[-1:]):
            means = totals["sums"][label] / counts[label]
            variances = (totals["squares"][label] / counts[label] - means**2).clip(min=0)
            relative = np.divide(variances, means**2, out=np.zeros_like(means), where=means != 0)
            order = np.argsort(-means, kind="stable")
            masked = [] if frame is None else np.flatnonzero(frame[label, order] == 0).tolist()
            plots.append(
                {
                    "class": self.federation.spec.classes[label],
                    "means": means[order].round(5).tolist(),
                    "relative_variances": relative[order].round(5).tolist(),
                    "masked": masked,
                }
            )
        return plots
