"""Units that differ only by a metric prefix, and so convert without doubt."""

import math
import re
import unicodedata

MONEY = "[$\u00a2-\u00a5\u0e3f\u20a0-\u20c0]"
_METRIC = re.compile(r"(k|d|c|mc|m|\u03bc|u|n|)(g|l|m|mol)")
_POWERS = {"k": 3, "": 0, "d": -1, "c": -2, "m": -3, "mc": -6, "\u03bc": -6, "u": -6, "n": -9}


def is_money(unit: str) -> bool:
    """Say whether the unit is the sign of a currency."""
    return re.fullmatch(MONEY, unit) is not None


def factor_between(unit: str, target: str) -> float:
    """Return what turns a number in `unit` into one in `target`, or NaN if nothing does."""
    if _plain(unit).casefold() == _plain(target).casefold():
        return 1.0
    base, power = _without_prefixes(unit)
    target_base, target_power = _without_prefixes(target)
    return 10.0 ** (power - target_power) if base == target_base else math.nan


def _without_prefixes(unit: str) -> tuple[list[str], int]:
    """Return the parts of a unit such as mg/dl, and the power of ten that their prefixes make."""
    parts = []
    power = 0
    for place, part in enumerate(_plain(unit).split("/")):
        metric = _METRIC.fullmatch(part)
        parts.append(metric[2] if metric else part)
        if metric:
            power += -_POWERS[metric[1]] if place else _POWERS[metric[1]]
    return parts, power


def _plain(unit: str) -> str:
    return unicodedata.normalize("NFKC", unit).replace("L", "l")
