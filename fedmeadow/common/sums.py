"""Sums whose bits do not depend on the order of their terms."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, nest, unnest

FINE = 2.0**32  # each term is rounded to 2^-32
COARSE = 2.0**10  # larger terms carry into a second word
LARGEST_TERM = 2.0**52  # with this, both words have room for 2^20 terms
BLOCK = 1 << 15  # entries that stay in the processor's cache through all passes
# Adding it rounds to a whole number, which then stands in the low bits: quicker than converting.
ROUNDER = np.float64(1.5 * 2.0**52)
FINE_WORD = "fine/"
COARSE_WORD = "coarse/"
DIGITS = 8  # of a number of any size
_DIGIT_BITS = 32
_FRACTION_BITS = 96


def check_sizes(magnitudes: Mapping[str, float], weight: float) -> None:
    """Raise ValueError if any term of these magnitudes is too large, once weighted."""
    for name, size in magnitudes.items():
        if not size * weight < LARGEST_TERM:
            raise ValueError(f"'{name}' holds values too large to sum")


class ExactSum:
    """Adds named arrays in fixed point, where addition is associative."""

    def __init__(self) -> None:
        self._fine: Arrays = {}
        self._coarse: Arrays = {}

    def add(self, terms: Mapping[str, Array], weight: float = 1.0) -> None:
        """Add `weight * terms`, or raise ValueError and add nothing."""
        check_sizes({name: magnitude(term) for name, term in terms.items()}, weight)
        for name, term in terms.items():
            self.add_difference(name, term, None, weight)

    def add_difference(self, name: str, term: Array, origin: Array | None, weight: float) -> None:
        """Add `weight * (term - origin)`, which the caller has checked."""
        fine = _word(self._fine, name, term.shape)
        flat = np.ravel(term)
        start = None if origin is None else np.ravel(origin)
        for at in range(0, len(flat), BLOCK):
            block = slice(at, at + BLOCK)
            scaled = flat[block].astype(np.float64)
            if start is not None:
                scaled -= start[block].astype(np.float64)  # faster than mixing the types
            scaled *= weight * FINE
            if magnitude(scaled) >= COARSE * FINE:
                carry = np.trunc(scaled / (COARSE * FINE))
                scaled -= carry * (COARSE * FINE)
                _word(self._coarse, name, term.shape)[block] += carry.astype(np.int64)
            scaled += ROUNDER
            whole = scaled.view(np.int64)
            whole -= ROUNDER.view(np.int64)
            fine[block] += whole

    def words(self) -> Arrays:
        """Return the sum's state, which another process can `merge`."""
        return nest(FINE_WORD, self._fine) | nest(COARSE_WORD, self._coarse)

    def merge(self, words: Mapping[str, Array]) -> None:
        """Add another sum, given as its `words`. Those that are read-only are not copied."""
        for prefix, sums in ((FINE_WORD, self._fine), (COARSE_WORD, self._coarse)):
            for name, word in unnest(prefix, words).items():
                if name not in sums:
                    copy = True if word.flags.writeable else None
                    sums[name] = np.array(word, np.int64, order="C", copy=copy)
                    continue
                total = sums[name]
                sums[name] = np.add(
                    total, word, out=total if total.flags.writeable else np.empty_like(total)
                )

    def total(self) -> Arrays:
        """Return the sum of each name, in float64."""
        return {name: self.divided(name, 1.0) for name in self._fine}

    def divided(self, name: str, divisor: float) -> Array:
        """Return the sum of one name over a divisor, in float64."""
        fine = self._fine[name]
        if name in self._coarse:
            return np.asarray((fine / FINE + self._coarse[name] * COARSE) / divisor)
        return np.asarray(fine / (FINE * divisor))  # the same bits, since FINE is a power of two

    @property
    def names(self) -> list[str]:
        """The names of the arrays that have been added."""
        return list(self._fine)


def magnitude(array: Array) -> float:
    """Return the largest absolute value in the array, or 0 if it is empty."""
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def to_digits(number: float | Fraction) -> list[int]:
    """Return the digits of a fixed-point number, since a secure sum takes only small numbers.

    The lowest digit is first, and the highest has the sign.
    """
    rest = round(Fraction(number) * 2**_FRACTION_BITS)
    digits = []
    for _ in range(DIGITS - 1):
        rest, digit = divmod(rest, 2**_DIGIT_BITS)
        digits.append(digit)
    return [*digits, rest]


def from_digits(digits: Array) -> Fraction:
    """Return the number that these digits, or the sums of such digits, stand for."""
    whole = sum(round(digit) << _DIGIT_BITS * place for place, digit in enumerate(digits.tolist()))
    return Fraction(whole, 2**_FRACTION_BITS)


def _word(words: Arrays, name: str, shape: tuple[int, ...]) -> Array:
    """Return a flat view of one array of the sum, which starts as zeros."""
    if name not in words:
        words[name] = np.zeros(shape, np.int64)
    elif not words[name].flags.writeable:
        words[name] = words[name].copy()
    return words[name].reshape(-1)
