"""Numbers such as -999, which people write where a value is not known.

Reading one as missing loses nothing, since the model is told where a value is missing.
"""

from typing import NamedTuple

import numpy as np

from fedmeadow.common.arrays import Array

_NINES = (99, 999, 9999, 99_999, 999_999, 9_999_999, 99_999_999, 999_999_999)
_LIKE_NINES = (98, 997, 998, 9997, 9998, 99.9, 999.9, 9999.9)
USUAL_CODES = tuple(
    sorted([-9.0, *(sign * float(n) for n in _NINES + _LIKE_NINES for sign in (1, -1))], key=abs)
)
# Where no row may sway how another is read, only these can be taken for gaps.
LONG_CODES = tuple(code for code in USUAL_CODES if code <= -99 or code >= 999)
_REPEATED_DIGITS = (77, 88, 666, 777, 888, 6666, 7777, 8888, 77_777, 88_888)
# These are often values too, so they count only where they recur.
_OTHER_CODES = (
    9.0,
    -1.0,
    -7.0,
    -8.0,
    *(sign * float(n) for n in _REPEATED_DIGITS for sign in (1, -1)),
)
_SHORT = 100  # below this, a code may well be a measurement too
_APART = 1.5  # times as far from zero as the other values
_FAR = 3.0
_REPEATS = 3  # rows
_ENOUGH = 5  # rows
_SPIKE = 5  # times as many rows as any other value


class Codes(NamedTuple):
    """The usual codes that a column holds, unless they are plainly measurements."""

    missing: list[float]  # they lie far from its other values
    doubtful: list[float]  # they lie among them, but in far too many rows


def find_codes(known: Array) -> Codes:
    """Return the codes among a column's known numbers."""
    codes = Codes([], [])
    numbers, counts = np.unique(known, return_counts=True)
    recurs = np.isin(numbers, _OTHER_CODES) & (counts >= _ENOUGH)
    is_code = np.isin(numbers, USUAL_CODES) | recurs
    if not is_code.any() or counts[~is_code].sum() < _ENOUGH:
        return codes
    others = numbers[~is_code]
    low = others.min()
    high = others.max()
    commonest = counts[~is_code & (numbers != 0)].max(initial=1)
    for code in sorted(set(numbers[is_code].tolist()), key=abs):
        rows = counts[numbers == code].sum()
        is_usual = code in USUAL_CODES
        if _lies_apart(code, rows, low, high) and (is_usual or _stands_alone(code, others)):
            codes.missing.append(code)
            continue
        if is_usual and rows >= _SPIKE * commonest and (abs(code) > _SHORT or code < low):
            codes.doubtful.append(code)
        low = min(low, code)
        high = max(high, code)
    return codes


def _lies_apart(code: float, rows: int, low: float, high: float) -> bool:
    """Say whether a code is far from the other values, which run from `low` to `high`."""
    reach = -low if code < 0 else high
    if abs(code) > _SHORT or rows >= _REPEATS:
        return abs(code) > _APART * reach
    is_the_only_negative = code < -9 and low >= 0
    return is_the_only_negative or abs(code) > _FAR * max(-low, high)


def _stands_alone(code: float, others: Array) -> bool:
    """Say whether it is further from the other values than those usually are from each other."""
    if len(others) < 2:
        return False
    return bool(np.abs(others - code).min() > _FAR * np.median(np.diff(others)))
