"""Real numbers as three small whole numbers each, which SecAgg+ adds without rounding."""

import math

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.errors import InputError

LARGEST_DIGIT = 2**21
MOST_TERMS = 1023  # more could wrap around SecAgg+'s modulus of 2^32
RESOLUTION = 2.0**-24
LARGEST_VALUE = 2.0**40
_BASE = 2.0 * LARGEST_DIGIT


def check_terms(user: str, clients: int) -> None:
    if not 2 <= clients <= MOST_TERMS:
        raise InputError(
            f"{user} needs 2 to {MOST_TERMS:,} clients that run its model, and has {clients:,}."
        )


def to_digits(arrays: Arrays) -> Array:
    flat = np.concatenate([arrays[name].astype(np.float64).reshape(-1) for name in sorted(arrays)])
    if not (np.abs(flat) < LARGEST_VALUE).all():
        raise ValueError("its statistics are not finite, or too large for a secure sum")
    rest, digits = np.rint(flat / RESOLUTION), []
    for _ in range(3):
        carry = np.rint(rest / _BASE)
        digits.append(rest - carry * _BASE)
        rest = carry
    return np.stack(digits)


def from_digits(digits: Array, shapes: Shapes) -> Arrays:
    flat = (digits[0] + _BASE * (digits[1] + _BASE * digits[2])) * RESOLUTION
    names = sorted(shapes)
    ends = np.cumsum([math.prod(shapes[name]) for name in names])
    pieces = np.split(flat, ends[:-1])
    return {name: piece.reshape(shapes[name]) for name, piece in zip(names, pieces, strict=True)}
