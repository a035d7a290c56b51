"""The two-layer CNN of arXiv 2502.08024, with signal learning and noise memorisation tracked.

Everything is float64. Axes: k client, i example, j class (+1, then -1), r filter, d coordinate.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.table import Table
from fedmeadow.common.seeds import derive_rng

CLASSES = np.array([1.0, -1.0])


class Setting(Table):
    """The data, the network and the training of one point of the study."""

    dimension: int = Field(200, ge=2, le=10_000)
    clients: int = Field(2, ge=2, le=100, multiple_of=2)
    examples: int = Field(10, ge=1, le=1000)  # a client
    filters: int = Field(10, ge=1, le=1000)  # a class
    signal: float = Field(3.0, gt=0, le=1000)  # its length
    noise: float = Field(1.0, gt=0, le=1000)
    spread: float = Field(0.01, gt=0, le=1000)  # of the initial weights
    lr: float = Field(0.1, gt=0, le=1000)
    target_loss: float = Field(0.1, gt=0)
    most_rounds: int = Field(2000, ge=1)
    tests: int = Field(2000, ge=1, le=100_000)
    # The three that a study sweeps.
    misaligned: int = Field(0, ge=0)
    balance: float = Field(0.5, ge=0, le=0.5)  # h: 1/2 is IID, 0 is one class a client
    steps: int = Field(100, ge=1)

    @model_validator(mode="after")
    def _has_that_many(self) -> Self:
        if self.misaligned > self.filters:
            raise ValueError("misaligned must not be above filters")
        return self

    @property
    def minority(self) -> int:
        """The examples that a client holds of its rarer class."""
        return min(round(self.balance * self.examples), self.examples // 2)


@dataclass
class Network:
    """The filters, and how they split into signal and noise.

    w = w(0) + j * gamma * mu / |mu|^2 + sum of p * xi / |xi|^2, at all times.
    """

    setting: Setting
    mu: Array  # d
    labels: Array  # k, i
    noises: Array  # k, i, d
    weights: Array  # j, r, d
    gamma: Array  # j, r: signal learning
    p: Array  # k, j, r, i: noise memorisation

    @classmethod
    def draw(cls, setting: Setting, seed: int) -> Self:
        """Draw the data and the filters. A seed gives all settings the same noise and start."""
        rng = derive_rng(seed, "two-layer")
        count = setting.examples
        mu = rng.normal(size=setting.dimension)
        mu *= setting.signal / np.linalg.norm(mu)
        held = np.where(np.arange(count) < setting.minority, -1.0, 1.0)
        labels = np.outer(np.tile(CLASSES, setting.clients // 2), held)
        noises = _noise(rng, setting, mu, labels.shape)
        weights = setting.spread * rng.normal(size=(2, setting.filters, setting.dimension))
        along = weights @ mu / (mu @ mu)
        sides = np.outer(CLASSES, np.where(np.arange(setting.filters) < setting.misaligned, -1, 1))
        weights += (sides * np.abs(along) - along)[..., None] * mu
        p = np.zeros((setting.clients, 2, setting.filters, count))
        return cls(setting, mu, labels, noises, weights, np.zeros_like(along), p)

    def round(self) -> None:
        """Train one round of FedAvg, with gradient descent at each client."""
        setting = self.setting
        mu = self.mu
        noises = self.noises
        rate = setting.lr / (setting.examples * setting.filters)
        labels = self.labels[:, None, None, :]
        lengths = np.square(noises).sum(2)[:, None, None, :]
        weights = np.repeat(self.weights[None], setting.clients, axis=0)
        for _ in range(setting.steps):
            on_signal, on_noise = _activations(weights, mu, self.labels, noises)
            margins = self.labels * _output(on_signal, on_noise)
            pull = rate * np.exp(-np.logaddexp(0, margins))[:, None, None, :]
            signal = (pull * (on_signal >= 0)).sum(3)
            noise = pull * (on_noise >= 0) * labels * CLASSES[:, None, None]
            weights += (signal * CLASSES[:, None])[..., None] * mu + noise @ noises[:, None]
            self.gamma += signal.mean(0) * (mu @ mu)
            self.p += noise * lengths / setting.clients
        self.weights = weights.mean(0)

    def margins(self, labels: Array, noises: Array) -> Array:
        """Return the output for each example, with the sign by which more is better."""
        outputs = _output(*_activations(self.weights[None], self.mu, labels, noises))
        return np.asarray(labels * outputs)

    def loss(self) -> float:
        """Return the mean logistic loss on the training examples."""
        return float(np.logaddexp(0, -self.margins(self.labels, self.noises)).mean())

    def test_error(self, seed: int) -> float:
        """Return the share of newly drawn examples that it gets wrong."""
        rng = derive_rng(seed, "two-layer tests")
        shape = (1, self.setting.tests)
        noises = _noise(rng, self.setting, self.mu, shape)
        return float((self.margins(rng.choice(CLASSES, shape), noises) <= 0).mean())

    @property
    def memorised(self) -> Array:
        """For each filter, the sum of its positive entries of p."""
        return np.asarray(self.p.clip(min=0).sum((0, 3)))


def _noise(rng: np.random.Generator, setting: Setting, mu: Array, shape: tuple[int, ...]) -> Array:
    draws = setting.noise * rng.normal(size=(*shape, setting.dimension))
    return np.asarray(draws - (draws @ mu / (mu @ mu))[..., None] * mu)


def _activations(weights: Array, mu: Array, labels: Array, noises: Array) -> tuple[Array, Array]:
    """Return the activations before the ReLU on each of the two patches, as (k, j, r, i)."""
    on_signal = (weights @ mu)[..., None] * labels[:, None, None, :]
    return on_signal, weights @ noises.transpose(0, 2, 1)[:, None]


def _output(on_signal: Array, on_noise: Array) -> Array:
    by_class = (np.maximum(on_signal, 0) + np.maximum(on_noise, 0)).mean(2)
    return np.asarray(by_class[:, 0] - by_class[:, 1])
