"""The method `lda`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from fedmeadow.common.arrays import Array, Arrays, nest, without
from fedmeadow.common.config.table import Table
from fedmeadow.common.models.classifier import HEAD, OFFSET, POWER, to_arrays
from fedmeadow.strategies.components.heads.class_statistics import (
    HeadFromStatistics,
    Moments,
    Pooled,
    StatisticsOptions,
)
from fedmeadow.strategies.components.heads.head_tools import linear_head
from fedmeadow.strategies.components.heads.private_head import answer_shapes, fit_private_head
from fedmeadow.strategies.components.heads.staged_head import stage_scales
from fedmeadow.strategies.contract.declaration import EITHER_UNIT, Declaration
from fedmeadow.strategies.contract.roles import OffersOptions
from fedmeadow.strategies.contract.views import Clients

_DROWNED = 0.5
_USUAL_SHRINKAGE = 0.1
_SHRINKAGE_A_FEATURE = 0.25  # for each example
_TRIED = (0.1, 0.3, 3, 10)  # times the default shrinkage


def _constant(covariance: Tensor, means: Tensor) -> Tensor:
    """Return the u for which u . z is nearest to 1. Through it, a head can do without a bias."""
    second_moment = covariance + means.T @ means / len(means)
    direction: Tensor = torch.linalg.pinv(second_moment, hermitian=True) @ means.mean(0)
    return direction


class LDA(HeadFromStatistics, OffersOptions):
    """The closed-form head: w_c = S^-1 mu_c and b_c = -w_c . mu_c / 2, with one covariance S."""

    name = "lda"
    declares = Declaration(
        private_under=EITHER_UNIT,
        sends_by_class=True,
        fits_head=True,
        balances=True,
        finish_only=True,
    )
    follows_features = True
    unseen = "they are never predicted"
    estimated_counts: Array | None = None  # under a budget, once it has finished
    offered_key = "lda.shrinkage"
    # What its last head was fitted to, and the model that has that head.
    _fitted_to: tuple[Pooled, Arrays] | None = None
    _finished: Arrays

    class Options(StatisticsOptions):
        transform: Literal["auto", "tukey", "none"] = "none"
        """As `ccvr.transform`."""
        shrinkage: Annotated[float, Field(gt=0)] | Literal["auto"] = _USUAL_SHRINKAGE
        """This times the mean variance is added to the covariance's diagonal. With `"auto"` it
        is 0.25 times the features over the examples. For a table the default is 1, and for
        `patchnet` and wherever `model.features` asks for stages it is `"auto"`."""

    options: Options

    def __init__(self, options: Table | None = None) -> None:
        super().__init__(options)
        refused = {}
        if self.options.min_count > 1:
            refused["min-count"] = (
                "one example could then move a whole class into the sums. The noise hides it anyway"
            )
        if self.options.transform != "none":
            refused["transform"] = "the private head centres and scales the features in its own way"
        self.declares = replace(self.declares, options_not_private=refused)

    @property
    def moments(self) -> Moments:
        return "pooled"

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        if not (self._federation and self._federation.experiment.privacy.epsilon):
            self._finished = super().finish(model, clients)
            return self._finished
        model = self.as_read(model, clients)
        classes, width = linear_head(self.name, model)["weight"].shape

        def ask(question: str, given: Arrays) -> Arrays:
            shapes = answer_shapes(question, classes, width)
            return clients.total(question, model, shapes, given, self.options.secure is True)

        shrinkage = _USUAL_SHRINKAGE if self.options.shrinkage == "auto" else self.options.shrinkage
        head, noise, self.estimated_counts = fit_private_head(ask, shrinkage)
        if noise > _DROWNED:
            clients.note(
                f"about {noise:.0%} of a usual class's statistics is noise, so the head may be "
                "poor. It needs more data or a larger privacy.epsilon."
            )
        return without((HEAD, POWER, OFFSET), model) | nest(HEAD, head)

    def with_other_options(self) -> Iterator[tuple[float, Arrays]]:
        if self._fitted_to is None:
            return
        pooled, head = self._fitted_to
        for factor in _TRIED:
            shrinkage = float(f"{factor * self._shrinkage(pooled):.2g}")
            yield shrinkage, self._finished | self._solve(pooled, head, shrinkage)

    def fit(self, pooled: Pooled, head: Arrays) -> Arrays:
        self._fitted_to = pooled, head
        return self._solve(pooled, head, self._shrinkage(pooled))

    def _shrinkage(self, pooled: Pooled) -> float:
        if self.options.shrinkage != "auto":
            return self.options.shrinkage
        return _SHRINKAGE_A_FEATURE * pooled.sums.shape[1] / float(pooled.counts.sum())

    def _solve(self, pooled: Pooled, head: Arrays, shrinkage: float) -> Arrays:
        covariance = pooled.within_class_covariance()
        scales = stage_scales(covariance.diagonal(), pooled.stage_widths)
        covariance *= scales.outer(scales)
        means = pooled.means * scales
        variance = float(covariance.diagonal().mean())
        # With no spread inside the classes, this is the nearest mean.
        covariance.diagonal().add_(shrinkage * variance if variance > 1e-9 else 1.0)
        try:
            weight = torch.linalg.solve(covariance, means.T).T
        except LinAlgError:  # too little shrinkage for its dead features
            weight = means @ torch.linalg.pinv(covariance)
        bias = -(weight * means).sum(1) / 2
        tensors = {"weight": weight, "bias": bias}
        if "bias" not in head:
            tensors = {"weight": weight + bias.outer(_constant(covariance, means[pooled.present]))}
        tensors["weight"] = tensors["weight"] * scales
        fitted = nest(HEAD, to_arrays({name: tensor.float() for name, tensor in tensors.items()}))
        if len(pooled.present) < len(means):
            fitted |= to_arrays({OFFSET: (pooled.counts > 0).float().log()})
        return fitted
