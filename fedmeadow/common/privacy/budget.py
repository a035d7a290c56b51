"""How an experiment's epsilon is laid out. The server and each site work it out by themselves."""

import math
from typing import Literal, Self

from pydantic import BaseModel

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.privacy.accountant import (
    Gaussian,
    noise_multiplier,
    single_noise_multiplier,
)
from fedmeadow.common.privacy.secure_terms import COLLUDERS

ROUND = "round"
# The private head's two questions, and the part of a head's share that each takes.
CENTRE, MOMENTS = "centre", "moments"
_OF_A_HEAD = {CENTRE: 0.1, MOMENTS: 0.9}
_ROUNDING = 1e-9


class Budget(BaseModel, frozen=True):
    """Shares are those of 1 / noise_multiplier², which adds up when Gaussian sums are composed."""

    epsilon: float
    delta: float
    unit: Literal["example", "client"]
    turns: int  # the most rounds in which one client trains
    heads: int  # closed-form heads: at the start, as the finish, or both
    head_share: float  # of all of them together

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        privacy, rounds = experiment.privacy, experiment.rounds
        finish = "lda" in experiment.method.split("+")
        start = experiment.model.head == "lda" and bool(rounds or not finish)
        heads = start + finish
        return cls(
            epsilon=privacy.epsilon,
            delta=privacy.delta,
            unit=privacy.unit,
            turns=turns_in(rounds, experiment.train.fraction),
            heads=heads,
            head_share=(privacy.head_share if rounds else 1.0) if heads else 0.0,
        )

    def allows(self, kind: str) -> int:
        """How often a client may train, or answer one of the head's questions."""
        return self.turns if kind == ROUND else self.heads

    def question(self, name: str) -> Gaussian:
        return self._sum(self.head_share / self.heads * _OF_A_HEAD[name])

    def round(self, batches: int = 1, epochs: int = 1) -> Gaussian:
        """One client's turn. Without arguments it is one sum, of updates."""
        steps, rate = batches * epochs, 1 / batches
        heads = self._sum(self.head_share) if self.heads else None
        noise = noise_multiplier(self.epsilon, self.delta, steps * self.turns, rate, heads)
        return Gaussian(noise, steps, rate)

    def _sum(self, share: float) -> Gaussian:
        return Gaussian(single_noise_multiplier(self.epsilon, self.delta) / math.sqrt(share))


def turns_in(rounds: int, fraction: float) -> int:
    return math.ceil(rounds * fraction - _ROUNDING)


def cohort_size(fraction: float, clients: int) -> int:
    """Rounded down, so that taking turns gives no client more rounds than `turns_in`."""
    return math.floor(fraction * clients + _ROUNDING)


def noise_share(least_summed: int) -> float:
    """The part of a sum's noise, as a deviation, that each of its clients adds.

    A client that colludes knows its own noise, so that of the others must be enough without it.
    """
    return 1 / math.sqrt(max(least_summed - COLLUDERS, 1))
