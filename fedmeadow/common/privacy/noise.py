"""Randomness that protects data. It comes from the operating system, since the seed is public."""

import math
from os import urandom

import numpy as np

from fedmeadow.common.arrays import Array

_BITS = 52


def uniform(count: int) -> Array:
    """Return uniform draws in float64, strictly between 0 and 1."""
    words = np.frombuffer(urandom(8 * count), np.uint64) >> np.uint64(64 - _BITS)
    return np.asarray((words + 0.5) / 2.0**_BITS)


def standard_normal(count: int) -> Array:
    """Return standard normal draws in float64."""
    import torch  # not before it is needed: `--help` imports this module

    return np.asarray(torch.special.ndtri(torch.from_numpy(uniform(count))))


def with_noise(values: Array, deviation: float) -> Array:
    """Return the values with Gaussian noise, which is added in float64 and rounded to float32.

    The lowest bits of a floating-point sum can betray its terms, and the rounding drops them.
    """
    noise = standard_normal(math.prod(values.shape)).reshape(values.shape)
    return np.asarray(values + deviation * noise, np.float32)


def poisson_sample(count: int, rate: float) -> Array:
    """Return those of `count` positions that are drawn, each by itself with the chance `rate`."""
    return np.flatnonzero(uniform(count) < rate)


def secret_seed() -> int:
    """Return a seed of 63 bits that nobody can derive."""
    return int.from_bytes(urandom(8)) >> 1
