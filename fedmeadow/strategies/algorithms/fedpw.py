"""The method `fedpw`."""

import math
from functools import partial
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedmeadow.common.arrays import Array, Arrays, are_unnamed, unnamed_statistics
from fedmeadow.common.config.table import Table
from fedmeadow.common.text import some
from fedmeadow.common.training.plan import TRAIN_LOSS
from fedmeadow.strategies.components.adaptive_weighting import (
    advance,
    array_threads,
    balance,
    consensus,
    shares_of,
)
from fedmeadow.strategies.components.parameter_adjustment import adjust, mask_rates
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.roles import Adviser
from fedmeadow.strategies.contract.views import Cohort, Round, Update

_SMALLEST_LOSS = 1e-8


class FedPW(Adviser):
    """FedPW (Guan et al., 2025): adaptive weighting (AW) and parameter adjustment (PA)."""

    name = "fedpw"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="it weighs clients by losses that they would send without noise",
    )
    needs_cohort = True

    class Options(Table):
        aw: bool = True
        """Whether adaptive weighting is on."""
        pa: bool = True
        """Whether parameter adjustment is on."""
        momentum: float = Field(0.3, gt=0, le=1)
        """β, the momentum of the clients' weights."""
        mask_rate: float = Field(0.3, ge=0, lt=1)
        """c, the mean share of an update's entries that are dropped."""
        max_mask_rate: float = Field(0.9, ge=0, lt=1)
        """The cap on any client's mask rate."""
        rates: Literal["raw", "smoothed"] = "raw"
        """Mask rates from this round's losses, or from the `"smoothed"` loss track."""
        consensus: Literal["product", "cosine"] = "cosine"
        """How updates are compared. The authors' `"product"` favours long updates."""
        size_power: float = Field(0.5, ge=0, le=1)
        """Weights are multiplied by the clients' examples to this power. The authors' is 0."""
        loss_key: str = TRAIN_LOSS
        """The metric in which your own clients report their loss."""

        @model_validator(mode="after")
        def _is_consistent(self) -> Self:
            if self.mask_rate > self.max_mask_rate:
                raise ValueError("mask-rate must not be above max-mask-rate")
            if self.rates == "smoothed" and not self.aw:
                raise ValueError("smoothed rates come from the loss track, so they need aw")
            return self

    options: Options

    def __init__(self, options: Table | None = None) -> None:
        super().__init__(options)
        wanted = {Slot.WEIGHTS: self.options.aw, Slot.COMBINE: self.options.pa}
        self.slots = frozenset(slot for slot, on in wanted.items() if on)

    def objects_to(self, other: Part) -> str | None:
        if self.slots & other.slots == {Slot.WEIGHTS} and not other.declares.pools_data:
            return "both set the clients' weights, unless fedpw.aw = false"
        return None

    def advise(self, model: Arrays) -> list[str]:
        if not are_unnamed(model):
            return []
        statistics = unnamed_statistics(model)
        found = f"arrays {some(statistics)} are" if statistics else "none is"
        return [
            f"the arrays have no names. By their shapes and order, {found} taken for BatchNorm's "
            "statistics, which are only averaged. If that is wrong, send the model's state_dict."
        ]

    def check(self, update: Update) -> None:
        update.number(self.options.loss_key)

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        clients = [update.name for update in round_.updates]
        losses = self._losses(round_)
        if len(clients) == 1:
            return np.ones(1)
        products, level = consensus(cohort, self.options.consensus == "cosine")
        beta = self.options.momentum
        by_consensus = advance(self.state, "consensus", clients, shares_of(products), level, beta)
        by_loss = advance(self.state, "loss", clients, shares_of(losses), losses.mean(), beta)
        gamma = round_.log["balance"] = balance(by_consensus, by_loss)
        weights = gamma * by_consensus + (1 - gamma) * by_loss
        # At equal weights, clients of a few batches would shorten the cohort's step.
        factors = np.array([update.samples for update in round_.updates]) ** self.options.size_power
        if len(set(factors)) > 1:
            weights = shares_of(weights * factors)
        round_.log["weights"] = _by_client(round_, weights)
        return weights

    def combine(self, cohort: Cohort, coefficients: Array, round_: Round) -> Arrays:
        options = self.options
        updates = round_.updates
        losses = self._losses(round_)
        rates = np.zeros(len(updates))
        if len(updates) > 1:
            if options.rates == "smoothed":
                losses = np.array([self.state[f"loss/clients/{u.name}"][0] for u in updates])
            if "started" in self.state:
                rates = mask_rates(losses, options.mask_rate, options.max_mask_rate)
            self.state["started"] = np.array(True)
        round_.log["weights"] = _by_client(round_, coefficients)
        round_.log["mask_rates"] = _by_client(round_, rates)
        if not rates.any():
            return super().combine(cohort, coefficients, round_)
        clients = cohort.clients

        def read(name: str, place: int) -> Array:
            return cohort.delta(clients[place], name)

        combined = {}
        with array_threads() as threads:
            for name in cohort.names:
                size = math.prod(cohort.shapes[name])
                combined[name] = adjust(
                    partial(read, name), size, coefficients, rates, options.mask_rate, threads.map
                )
        return combined

    def _losses(self, round_: Round) -> Array:
        losses = [update.metrics[self.options.loss_key] for update in round_.updates]
        return np.array(losses, dtype=np.float64).clip(min=_SMALLEST_LOSS)


def _by_client(round_: Round, values: Array) -> dict[str, float]:
    return dict(zip((update.name for update in round_.updates), values.tolist(), strict=True))
