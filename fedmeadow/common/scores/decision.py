"""How a model's logits become its answer."""

from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from fedmeadow.common.arrays import Array

LARGEST_LOG_ODDS = 1e6  # a masked class's are infinite


class Decision(BaseModel, frozen=True, allow_inf_nan=False):
    """The likeliest class. With a cutoff: the positive class from there on, and else another.

    With `multi_label`: each finding whose logit reaches its cutoff, which by default is 0.
    """

    positive: int | None = Field(None, ge=0)
    cutoff: float | None = None  # in log odds, since probabilities near 0 and 1 lose their order
    multi_label: bool = False
    cutoffs: tuple[float, ...] = ()

    @property
    def has_threshold(self) -> bool:
        return self.cutoff is not None or bool(self.cutoffs)

    @property
    def thresholds(self) -> list[float]:
        return list(to_probability(np.array(self.cutoffs)).tolist())

    @property
    def threshold(self) -> float | None:
        """The cutoff as a probability."""
        return None if self.cutoff is None else float(to_probability(np.array(self.cutoff)))

    def without_cutoff(self) -> Self:
        return type(self)(positive=self.positive, multi_label=self.multi_label)

    def answers(self, logits: Array) -> Array:
        if self.multi_label:
            return np.asarray(logits >= np.array(self.cutoffs or 0.0))
        if self.cutoff is None or self.positive is None:
            return np.asarray(logits.argmax(1))
        others = logits.copy()
        others[:, self.positive] = -np.inf
        found = log_odds(logits)[:, self.positive] >= self.cutoff
        return np.where(found, self.positive, others.argmax(1))


LIKELIEST = Decision()


def log_odds(logits: Array) -> Array:
    """Of each class against all others, in float64."""
    logits = logits.astype(np.float64)
    rows, top = np.arange(len(logits)), logits.argmax(1)
    shifted = logits - logits[rows, top, None]
    weights = np.exp(shifted)
    rivals = shifted.copy()
    rivals[rows, top] = -np.inf
    with np.errstate(divide="ignore"):
        odds = shifted - np.log(weights.sum(1, keepdims=True) - weights)
    odds[rows, top] = -np.logaddexp.reduce(rivals, axis=1)  # the difference above would cancel
    return np.asarray(odds.clip(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS))


def to_probability(odds: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -odds)))
