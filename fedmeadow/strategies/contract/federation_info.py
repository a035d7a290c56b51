"""What the server knows of FedMeadow's own clients: the experiment, and who may run what."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout, Role, unnest
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import model_layout
from fedmeadow.common.models.spec import ModelSpec, task_of
from fedmeadow.common.protocol.handshake import ClassCounts
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.text import some


@dataclass(frozen=True)
class FederationInfo:
    experiment: Experiment
    spec: ModelSpec  # the first architecture, at full width
    limits: Mapping[str, float]  # by client: the largest width that it will run
    real: bool = False  # whether the clients are sites with their own data
    # By client. Only a site that is absent when a checkpoint of format 1 resumes has none.
    counts: Mapping[str, ClassCounts] = field(default_factory=dict)
    may_thaw: bool = False  # whether a method may train what a model's factory froze
    idle: frozenset[str] = frozenset()  # those without training examples, who are never asked
    pooled: ClassCounts | None = None  # all clients' counts together, from a secure sum
    # A site with a certificate joins no secure sum with a site that has none.
    can_mask: bool = True

    @property
    def hidden(self) -> bool:
        """Whether `counts` is empty, since no client says how many examples it has."""
        return self.experiment.privacy.hides_clients

    @property
    def shares_scores(self) -> bool:
        """Under a privacy budget, only a simulation's test examples are public."""
        return not (self.real and self.experiment.privacy.epsilon)

    def training_counts(self, client: str) -> Array:
        return self.counts[client].dense_train(len(self.spec.cells))

    def class_counts(self, split: str, clients: Iterable[str] | None = None) -> Array:
        """These clients' examples of each class in a split, as announced. By default everyone's."""
        totals = [0] * len(self.spec.cells)
        if self.pooled and clients is None:
            return np.array([getattr(self.pooled, split).get(c, 0) for c in range(len(totals))])
        for client in self.limits if clients is None else clients:
            if client in self.counts:
                for label, count in getattr(self.counts[client], split).items():
                    totals[label] += count
        return np.array(totals)

    @property
    def has_sites(self) -> bool:
        """Whether the clients are the data's own, real or simulated, and not dealt."""
        return self.real or self.experiment.partition.scheme == "column"

    @cached_property
    def decision(self) -> Decision:
        """It names the positive class, and has no threshold yet."""
        return self.task.decision(self.experiment.evaluate.positive, self.class_counts("train"))

    @cached_property
    def assigned(self) -> dict[str, ModelSpec]:
        """The model that each client trains: architectures in turn, and in each, widths in turn."""
        names = self.experiment.model.names
        widths = self.experiment.model.widths
        if len(self.limits) < len(names):
            raise InputError(
                f"model.name lists {len(names)} architectures for {len(self.limits)} clients."
            )
        assigned = {}
        for place, (client, limit) in enumerate(sorted(self.limits.items())):
            turn, family = divmod(place, len(names))
            largest = min(widths[turn % len(widths)], limit)
            allowed = [width for width in widths if width <= largest]
            if not allowed:
                raise InputError(
                    f"{client} runs no model wider than {limit:g}. Add such a width to "
                    "model.widths."
                )
            assigned[client] = self.spec.variant(names[family], max(allowed))
        return assigned

    @cached_property
    def task(self) -> Task:
        return task_of(self.spec)

    @cached_property
    def most_scored(self) -> int:
        """The most answers that one client gives on its test and validation examples."""
        splits = ([*own.test.values(), *own.validation.values()] for own in self.counts.values())
        return max(map(sum, splits), default=0)

    @property
    def frozen_backbone(self) -> list[str]:
        backbone = self._backbones[self.spec.architecture]
        return list(backbone.select(backbone, Role.FROZEN))

    def layout(self, model: Arrays) -> Layout:
        """Of the global model, which holds one model of each architecture."""
        layout = Layout()
        for architecture, backbone in self._backbones.items():  # the first one's prefix is empty
            prefix = self.prefix_of(architecture)
            own = model_layout(backbone, unnest(prefix, model))
            layout.update({prefix + name: role for name, role in own.items()})
        return layout

    def prefix_of(self, architecture: str) -> str:
        """Where that architecture's arrays stand in the global model."""
        return "" if architecture == self.spec.architecture else f"family/{architecture}/"

    @cached_property
    def _backbones(self) -> dict[str, Layout]:
        asked = self.experiment.model
        names = dict.fromkeys([self.spec.architecture, *asked.names[1:]])
        models = (
            build_model(self.spec.variant(name)).tune(asked.tune, self.may_thaw) for name in names
        )
        return {model.spec.architecture: model.backbone_layout for model in models}

    def can_run(self, client: str, spec: ModelSpec) -> bool:
        return spec.width <= self.limits[client]

    def require_whole_models(self) -> None:
        limited = sorted(client for client, limit in self.limits.items() if limit < 1)
        if limited:
            raise InputError(
                f"The whole model is too wide for {some(limited)}. Add 'heterofl' or 'fedrolex' "
                "to the method, and a narrower width to model.widths."
            )
