"""The method `fedfd`."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.table import Table
from fedmeadow.common.errors import InputError
from fedmeadow.common.seeds import derive_seed
from fedmeadow.strategies.components.distillation import (
    Distiller,
    Outputs,
    Targets,
    Term,
    soft_divergence,
)
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.roles import policy_of
from fedmeadow.strategies.contract.sub_model import SubModel

_START_SPREAD = 1e-3
# This many Taylor terms are exact in fp32 up to this norm.
_TERMS = 14
_REACH = 2.0
_MOST_STRIDES = 50


def rotate(rows: Tensor, generator: Tensor) -> Tensor:
    """Return rows @ exp(A - A^T), at far less cost for a batch than forming the matrix."""
    skew = generator - generator.T
    norm = float(skew.detach().abs().sum(0).max())
    if not norm < _REACH * _MOST_STRIDES:
        return rows @ torch.matrix_exp(skew)
    strides = max(math.ceil(norm / _REACH), 1)
    for _ in range(strides):
        term = rows
        for order in range(1, _TERMS + 1):
            term = term @ skew / (strides * order)
            rows = rows + term
    return rows


class FedFD(Distiller):
    """FedFD (Li et al., 2025): distil each group's features through an orthogonal projection."""

    name = "fedfd"
    declares = Declaration(
        why_not_private="sub-models need BatchNorm statistics, which are withheld",
        uses_proxy=True,
        reads_models=True,
        needs_trained_backbone="it distils features, which are then fixed",
    )

    class Options(Table):
        weight: float = Field(50.0, ge=0)
        """The factor on its loss."""
        temperature: float = Field(1.0, gt=0)
        """The temperature of the softmax over features."""
        direction: Literal["forward", "reverse"] = "forward"
        """`"forward"` is KL(teachers ‖ student), and `"reverse"` swaps them."""
        grouping: bool = True
        """Whether teachers of one architecture and width are averaged. Otherwise each has its own
        projection."""
        orthogonal: bool = True
        """Whether the projections stay orthogonal."""
        size_power: float = Field(2.0, ge=0, le=8)
        """A group of teachers counts by its number of features to this power."""
        projection_rate: float = Field(10.0, ge=0)
        """The projections learn at this multiple of `distill.lr`."""

    options: Options

    def begin(self, model: Arrays) -> Arrays:
        for spec in set(self.federation.assigned.values()):
            if self.federation.build(spec).head.in_features == 1:
                raise InputError(
                    f"{spec.title} has one feature, whose softmax can teach 'fedfd' nothing."
                )
        return model

    def group(self, client: str, sub_model: SubModel) -> str:
        return sub_model.spec.label if self.options.grouping else client

    def lesson(self, outputs: Outputs) -> Tensor:
        return outputs.features

    def term(self, student: SubModel, groups: Mapping[str, SubModel], device: torch.device) -> Term:
        options = self.options
        family = student.spec.architecture
        # The policy knows, not the clients: FedRolex's model may be wider than any that is trained.
        policy = policy_of(self.companions)
        variants = policy.variants if policy else [student.spec]
        kin = (spec for spec in variants if spec.architecture == family)
        is_widest = student.spec.width == max(spec.width for spec in kin)
        owner = family if is_widest else student.spec.label
        learnt = {}
        columns = {}
        for group, sub_model in groups.items():
            size = len(sub_model.features)
            key = f"projection/{owner}/{group}"
            same = sub_model.spec.architecture == family  # then the channels match to begin with
            if same and not is_widest and sub_model.features[0]:
                continue  # a rolling window has no fixed place among a narrow student's channels
            channels = sub_model.features if same else range(size)
            columns[group] = key, torch.tensor(channels, device=device)
            start = self._projection(key, max(len(student.features), size))
            learnt[key] = start.to(device).requires_grad_()
        if not columns:
            return Term(lambda _outputs, _targets: torch.zeros((), device=device))
        # KL pulls on each of d features by 1 / d, so at equal shares the weakest teachers lead.
        shares = torch.tensor([float(len(kept)) for _, kept in columns.values()], device=device)
        shares = shares**options.size_power / (shares**options.size_power).mean()

        def loss(outputs: Outputs, targets: Targets) -> Tensor:
            divergences = []
            for group, (key, kept) in columns.items():
                matrix = learnt[key]
                padded = F.pad(outputs.features, (0, len(matrix) - outputs.features.shape[1]))
                turned = rotate(padded, matrix) if options.orthogonal else padded @ matrix
                pair = targets[group], turned[:, kept]
                first, second = pair if options.direction == "forward" else pair[::-1]
                divergences.append(soft_divergence(first, second, options.temperature))
            return options.weight * (shares * torch.stack(divergences)).mean()

        return Term(loss, learnt, options.projection_rate)

    def _projection(self, key: str, size: int) -> Tensor:
        """Return the matrix A, or without orthogonality a free one that starts as exp(A - A^T)."""
        if key in self.state:
            return torch.tensor(self.state[key])
        draws = torch.Generator().manual_seed(derive_seed(self.seed, key))
        start = _START_SPREAD * torch.randn(size, size, generator=draws)
        return start if self.options.orthogonal else rotate(torch.eye(size), start)
