"""What the methods know of attached nodes that each run one of a user's models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import torch

from fedmeadow.common.arrays import Arrays, Layout, nest
from fedmeadow.common.config.settings import Experiment, Partition
from fedmeadow.common.device import CPU
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.privacy.census import Census
from fedmeadow.strategies.algorithms.heterofl import HeteroFL
from fedmeadow.strategies.attached.clients import AttachedFederation
from fedmeadow.strategies.attached.mixed.models import OwnModel
from fedmeadow.strategies.attached.mixed.proxy import ProxyBatches
from fedmeadow.strategies.components.static_norm import with_pooled_statistics
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Clients


@dataclass(frozen=True)
class MixedFederation(AttachedFederation):
    """The nodes choose their models, and the server builds them from the user's factories.

    Attributes:
        models: In the user's order.
        holders: Each node's model, by its name. It grows as nodes join.
        batches: Those of the proxy, if the server distils.
    """

    models: Sequence[OwnModel] = ()
    holders: dict[str, OwnModel] = field(default_factory=dict)
    batches: ProxyBatches | None = None

    @classmethod
    def holding(
        cls,
        experiment: Experiment,
        models: Sequence[OwnModel],
        holders: dict[str, OwnModel],
        batches: ProxyBatches | None = None,
    ) -> Self:
        """Return that of the nodes that hold these models."""
        experiment = experiment.changed(partition=Partition().changed(clients=len(holders)))
        limits = dict.fromkeys(holders, 1.0)
        spec = models[0].spec
        return cls(
            experiment, spec, limits, real=True, models=models, holders=holders, batches=batches
        )

    @property
    def assigned(self) -> dict[str, ModelSpec]:
        """The model that each node has."""
        return {name: model.spec for name, model in self.holders.items()}

    @cached_property
    def census(self) -> Census:
        """No node is asked for its counts of classes."""
        return Census(self.task.cells)

    def model_of(self, spec: ModelSpec) -> OwnModel:
        """Return the model that has this spec."""
        return next(model for model in self.models if model.spec == spec)

    def build(self, spec: ModelSpec, device: torch.device = CPU) -> Classifier:
        return self.model_of(spec).build(device)

    def proxy_batches(self, number: int, device: torch.device) -> list[Any]:
        return self.batches.take() if self.batches else []

    def can_run(self, client: str, spec: ModelSpec) -> bool:
        return self.holders[client].spec == spec

    def layout(self, model: Arrays) -> Layout:
        return self._layout

    @cached_property
    def _layout(self) -> Layout:
        layout = Layout()
        for model in self.models:
            if model.spec.width == 1:
                layout |= nest(self.prefix_of(model.spec.architecture), model.build().own_layout())
        return layout


class OwnWidths(HeteroFL):
    """HeteroFL on a user's models. Their loops have no scaler, so no slice is scaled."""

    @cached_property
    def variants(self) -> list[ModelSpec]:
        specs = (model.spec for model in self._mixed.models)
        return sorted(specs, key=lambda spec: spec.width, reverse=True)

    def advise(self, model: Arrays) -> list[str]:
        return [
            f"{own_model.title} is trained as a slice of {own_model.spec.architecture}."
            for own_model in self._mixed.models
            if own_model.spec.width < 1
        ]

    def begin(self, model: Arrays) -> Arrays:
        """Return each family's widest model, as it is made, with `model` as the user's first."""
        families: Arrays = {}
        for spec in self.variants:
            if spec.width == 1:
                families |= nest(self._prefix(spec), self._mixed.build(spec).arrays())
        return self.sub_model(self._mixed.spec, 1).fill(families, model)

    def sub_model(self, spec: ModelSpec, number: int) -> SubModel:
        own_model = self._mixed.model_of(spec)
        indices = {
            own_model.names[k]: tuple(map(np.arange, shape))
            for k, shape in own_model.shapes.items()
        }
        return SubModel(spec, indices, self._prefix(spec))

    def extract(self, model: Arrays, spec: ModelSpec, clients: Clients) -> Arrays:
        return with_pooled_statistics(self.sub_model(spec, 1).cut(model), clients, secure=True)

    @property
    def _mixed(self) -> MixedFederation:
        return cast(MixedFederation, self.federation)
