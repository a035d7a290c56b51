"""The method `feddf`."""

from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor

from fedmeadow.common.config.table import Table
from fedmeadow.common.models.classifier import HEAD
from fedmeadow.strategies.components.distillation import (
    Distiller,
    Outputs,
    Targets,
    Term,
    soft_divergence,
)
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.sub_model import SubModel

_EVERYONE = "everyone"


class FedDF(Distiller):
    """FedDF (Lin et al., 2020): distil the mean of all clients' logits."""

    name = "feddf"
    declares = Declaration(
        why_not_private="distillation reads each client's own model or logits",
        uses_proxy=True,
        reads_models=True,
    )

    class Options(Table):
        weight: float = Field(1.0, ge=0)
        """The factor on its loss."""
        temperature: float = Field(1.0, gt=0)
        """The temperature of the softmax over logits."""

    options: Options

    def objects_to(self, other: Part) -> str | None:
        if HEAD.startswith(other.declares.withholds):
            return "logits need the clients' whole models, and their heads stay private"
        return None

    def group(self, client: str, sub_model: SubModel) -> str:
        return _EVERYONE

    def lesson(self, outputs: Outputs) -> Tensor:
        return outputs.logits

    def term(self, student: SubModel, groups: Mapping[str, SubModel], device: torch.device) -> Term:
        def loss(outputs: Outputs, targets: Targets) -> Tensor:
            weight = self.options.weight
            temperature = self.options.temperature
            return weight * soft_divergence(targets[_EVERYONE], outputs.logits, temperature)

        return Term(loss)
