"""Sums whose bits do not depend on the order of their terms."""

from collections.abc import Mapping

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, nest, unnest

FINE = 2.0**32  # each term is rounded to 2^-32
COARSE = 2.0**10  # larger terms carry into a second word
LARGEST_TERM = 2.0**52  # with this, both words have room for 2^20 terms
BLOCK = 1 << 15  # entries that stay in the processor's cache through all passes
# Adding it rounds to a whole number, which then stands in the low bits: quicker than converting.
ROUNDER = np.float64(1.5 * 2.0**52)
WORDS = ("fine/", "coarse/")


def check_summable(terms: Mapping[str, Array], weight: float = 1.0) -> None:
    check_sizes({name: magnitude(term) for name, term in terms.items()}, weight)


def check_sizes(magnitudes: Mapping[str, float], weight: float) -> None:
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
        check_summable(terms, weight)
        for name, term in terms.items():
            self.add_difference(name, term, None, weight)

    def add_difference(self, name: str, term: Array, origin: Array | None, weight: float) -> None:
        """Add `weight * (term - origin)`, which the caller has checked."""
        fine = _word(self._fine, name, term.shape)
        flat = np.ravel(term)
        start = None if origin is None else np.ravel(origin)
        for block in (slice(at, at + BLOCK) for at in range(0, len(flat), BLOCK)):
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
        """For `merge`, in another process."""
        return nest(WORDS[0], self._fine) | nest(WORDS[1], self._coarse)

    def merge(self, words: Mapping[str, Array]) -> None:
        for prefix, own in zip(WORDS, (self._fine, self._coarse), strict=True):
            for name, word in unnest(prefix, words).items():
                if name in own:
                    own[name] += word
                else:
                    own[name] = np.array(word, np.int64, order="C")

    def total(self) -> Arrays:
        totals = {name: np.asarray(fine / FINE) for name, fine in self._fine.items()}
        for name, coarse in self._coarse.items():
            totals[name] += coarse * COARSE
        return totals


def magnitude(array: Array) -> float:
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def _word(words: Arrays, name: str, shape: tuple[int, ...]) -> Array:
    """A flat view."""
    if name not in words:
        words[name] = np.zeros(shape, np.int64)
    return words[name].reshape(-1)
