"""The method `ridge`."""

from dataclasses import replace

import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.models.classifier import to_arrays
from fedmeadow.strategies.components.heads.class_floor import (
    FloorOptions,
    SumsByClass,
    check_class_sizes,
    class_sizes,
    reported_classes,
)
from fedmeadow.strategies.components.heads.class_statistics import (
    check_statistics,
    class_statistics,
    pool_statistics,
    rounded,
)
from fedmeadow.strategies.components.heads.head_tools import linear_head, with_head
from fedmeadow.strategies.components.heads.staged_head import stage_scales
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.views import CLASS_SIZES, Clients, Local


class Ridge(SumsByClass):
    """A regression's closed-form head: ridge regression on all clients' features together.

    The clients sum their features and targets as `lda` sums those of one class, under the same
    floor. Generalised cross-validation chooses the penalty.
    """

    name = "ridge"
    declares = Declaration(
        tasks=("regression",),
        why_not_private="its sums of features have no noise",
        sends_by_class=True,
        fits_head=True,
        finish_only=True,
    )
    Options = FloorOptions
    follows_features = True

    def answer(self, question: str, local: Local) -> Arrays:
        targets = local.examples.labels
        one_class = replace(local.examples, labels=torch.zeros_like(targets, dtype=torch.int64))
        if question == CLASS_SIZES:
            return class_sizes(local, one_class)
        task = local.model.task
        standard = (targets[:, None] - task.centre) / task.scale
        rows = torch.cat([local.model.features_of(local.examples), standard], 1)
        reported = reported_classes(local, one_class)
        return rounded(class_statistics(rows, one_class.labels, 1, "pooled", reported))

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        check_class_sizes({"groups": answer["counts"]} | answer, announced)
        if question != CLASS_SIZES:
            check_statistics(answer, "pooled", len(announced))

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        read = self.as_read(model, clients)
        width = linear_head(self.name, read)["weight"].size + 1  # the target comes last
        pooled = pool_statistics(self, clients, read, (1, width), "pooled", {}, self.floor())
        if pooled.counts[0] < 3:
            return model
        covariance = pooled.within_class_covariance()
        scales = stage_scales(covariance.diagonal()[:-1], pooled.stage_widths)
        with_target = torch.cat([scales, scales.new_ones(1)])
        covariance *= with_target.outer(with_target)
        weight = scales * fit_ridge(covariance, float(pooled.counts[0]))
        bias = pooled.means[:, -1] - pooled.means[:, :-1] @ weight
        return with_head(read, to_arrays({"weight": weight[None].float(), "bias": bias.float()}))


def fit_ridge(covariance: Tensor, examples: float) -> Tensor:
    """Return the features' weights, from their covariance with the target as its last entry."""
    variances, axes = torch.linalg.eigh(covariance[:-1, :-1])
    variances = variances.clamp(min=0)
    with_target = axes.T @ covariance[:-1, -1]
    penalties = variances.mean().clamp(min=1e-12) * torch.logspace(-3, 3, 25).double()[:, None]
    weights = with_target / (variances + penalties)  # along the axes, a row a penalty
    unexplained = covariance[-1, -1] - (2 * weights * with_target - variances * weights**2).sum(1)
    freedom = examples - 1 - (variances / (variances + penalties)).sum(1)
    best = (unexplained / freedom.clamp(min=1e-6) ** 2).argmin()
    return torch.as_tensor(axes @ weights[best])
