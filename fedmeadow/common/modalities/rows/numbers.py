"""Cells as numbers, with a decimal point or a decimal comma, and perhaps with a unit."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import as_mask
from fedmeadow.common.modalities.rows.units import MONEY, factor_between

OTHER_MARK = {".": ",", ",": "."}
_LONGEST = 60  # characters of a number with its unit
_MOST_UNITS = 50
_WITH_UNIT = re.compile(
    rf"'?(?P<minus>-?)(?P<before>{MONEY})?\s*(?P<digits>[-+0-9.,' ]*[0-9][.,]?(?:[eE][-+]?[0-9]+)?)"
    rf"(?:\s*(?P<sign>%|{MONEY})|\s(?P<word>(?:[^\W\d_]|°)(?:[^\W\d_]|/){{0,7}}[23]?))?"
)
_TYPESET = str.maketrans("\u2212\u2013\u2019", "--'")


def _form(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{OTHER_MARK[mark]} ']\d{{3}})+"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


@dataclass(frozen=True, eq=False)
class Numerals:
    """The distinct cells of one column. What is said of a cell depends on no other."""

    cells: pa.StringArray
    _values: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def fits(self) -> dict[str, Array]:
        """By decimal mark, the cells that are numbers if the file uses it."""
        return {mark: self.digits_match(_form(mark)) for mark in OTHER_MARK}

    @cached_property
    def are_numbers(self) -> Array:
        """Which cells are numbers with either mark, and in any unit."""
        return self.fits["."] | self.fits[","]

    @cached_property
    def ambiguous(self) -> Array:
        """Which cells are another number with each mark, such as 1,234 and 1.234."""
        return self.fits["."] & self.fits[","] & self.digits_match("[.,]")

    @cached_property
    def shows(self) -> dict[str, Array]:
        """By decimal mark, the cells that are numbers with that mark alone."""
        return {mark: self.fits[mark] & ~self.fits[other] for mark, other in OTHER_MARK.items()}

    @cached_property
    def units(self) -> dict[str, Array]:
        """By unit, the numbers that name it."""
        places = self._parts[1]
        units = {}
        for unit, cells in places.items():
            named = np.zeros(len(self.cells), bool)
            named[cells] = self.are_numbers[cells]
            if named.any():
                units[unit] = named
        return units

    @cached_property
    def bare(self) -> Array:
        """Which cells are numbers without a unit."""
        bare = self.are_numbers.copy()
        for named in self.units.values():
            bare &= ~named
        return bare

    def factors(self, target: str) -> Array:
        """Return what turns each cell into this unit: 1 for a bare number, and else perhaps NaN."""
        factors = np.where(self.bare, 1.0, np.nan)
        for unit, named in self.units.items():
            factors[named] = factor_between(unit, target)
        return factors

    def values(self, mark: str) -> Array:
        """Return the numbers as written, or NaN. `mark` settles the ambiguous cells."""
        if mark not in self._values:
            values = np.full(len(self.cells), np.nan)
            other = OTHER_MARK[mark]
            for used, cells in ((other, self.shows[other]), (mark, self.fits[mark])):
                if cells.any():
                    values[cells] = _parse(self._parts[0].filter(cells), used)
            self._values[mark] = values
        return self._values[mark]

    def digits_match(self, pattern: str) -> Array:
        """Return which cells match a regular expression, apart from their unit."""
        return _matches(self._parts[0], pattern)

    @cached_property
    def _parts(self) -> tuple[pa.StringArray, dict[str, list[int]]]:
        """The cells without their units, and by unit the places of those that had it."""
        is_plain = _matches(self.cells, r"^[-+\d.,eE]*$")
        if is_plain.all():
            return self.cells, {}
        candidates = ~is_plain & (pc.utf8_length(self.cells).to_numpy() <= _LONGEST)
        digits = []
        units = dict[str, list[int]]()
        cells = self.cells.filter(candidates).to_pylist()
        for place, cell in zip(np.flatnonzero(candidates).tolist(), cells, strict=True):
            number, unit = _split(cell)
            digits.append(number)
            if unit:
                units.setdefault(unit, []).append(place)
        if len(units) > _MOST_UNITS:  # these are words after a number, as in an address
            return self.cells, {}
        return pc.replace_with_mask(self.cells, candidates, pa.array(digits, pa.string())), units


def _split(cell: str) -> tuple[str, str]:
    """Return a cell's digits and its unit, or the cell and nothing if it has no such form."""
    plain = unicodedata.normalize("NFKC", cell)  # full-width digits, and narrow spaces
    found = _WITH_UNIT.fullmatch(plain.translate(_TYPESET))
    if not found:
        return cell, ""
    unit = "".join(found[part] or "" for part in ("before", "sign", "word"))
    return found["minus"] + found["digits"], unit


def _parse(numbers: pa.StringArray, mark: str) -> Array:
    digits = pc.replace_substring_regex(numbers, f"[{OTHER_MARK[mark]} ']", "")
    parsed: Array = pc.replace_substring(digits, mark, ".").cast(pa.float64()).to_numpy()
    return parsed


def _matches(cells: pa.StringArray, pattern: str) -> Array:
    return as_mask(pc.match_substring_regex(cells, pattern))
