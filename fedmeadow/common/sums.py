"""Sums whose bits do not depend on the order of their terms."""

from collections.abc import Mapping

import numpy as np

from fedmeadow.common.arrays import Array, Arrays

_FINE = 2.0**32  # each term is rounded to 2^-32
_COARSE = 2.0**10  # larger terms carry into a second word
LARGEST_TERM = 2.0**52  # with this, both words have room for 2^20 terms


def check_summable(terms: Mapping[str, Array], weight: float = 1.0) -> None:
    for name, term in terms.items():
        if not _magnitude(term) * weight < LARGEST_TERM:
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
            scaled = np.array(term, dtype=np.float64)
            scaled *= weight * _FINE
            if _magnitude(scaled) >= _COARSE * _FINE:
                carry = np.trunc(scaled / (_COARSE * _FINE))
                scaled -= carry * (_COARSE * _FINE)
                _accumulate(self._coarse, name, carry)
            _accumulate(self._fine, name, np.rint(scaled, out=scaled))

    def total(self) -> Arrays:
        return {
            name: np.asarray(fine / _FINE + self._coarse.get(name, 0) * _COARSE)
            for name, fine in self._fine.items()
        }


def _magnitude(array: Array) -> float:
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def _accumulate(words: Arrays, name: str, whole_numbers: Array) -> None:
    term = np.asarray(whole_numbers, dtype=np.int64)
    if name in words:
        words[name] += term
    else:
        words[name] = term
