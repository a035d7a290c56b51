"""Cells as numbers, with a decimal point or a decimal comma, and perhaps with a unit."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import as_mask
from fedmeadow.common.modalities.rows.cells.units import MONEY, factor_between

OTHER_MARK = {".": ",", ",": "."}
_LONGEST = 60  # characters of a number with its unit
_WITH_UNIT = re.compile(
    rf"'?(?P<minus>-?)(?P<before>{MONEY})?\s*(?P<digits>[-+0-9.,' ]*[0-9][.,]?(?:[eE][-+]?[0-9]+)?)"
    rf"(?:\s*(?P<sign>%|{MONEY})|\s(?P<word>(?:[^\W\d_]|°)(?:[^\W\d_]|/){{0,7}}[23]?))?"
)
_TYPESET = str.maketrans("\u2212\u2013\u2019", "--'")


def _form(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{OTHER_MARK[mark]} ']\d{{3}})+"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


_FORMS = {mark: _form(mark) for mark in OTHER_MARK}


class Texts:
    """The distinct cells of one column, or of several one after another.

    Arrow compiles a pattern anew at each call, which takes longer than a short column does.
    """

    def __init__(self, cells: pa.StringArray) -> None:
        self._cells = cells
        self._found: dict[object, Array] = {}

    def matches(self, pattern: str) -> Array:
        """Return which cells match a regular expression, in lower case."""
        return self._once(pattern, lambda: _matches(self._lower, pattern))

    def among(self, words: tuple[str, ...]) -> Array:
        """Return which cells are one of these words, in lower case."""
        listed = partial(pa.array, words, pa.string())
        return self._once(words, lambda: as_mask(pc.is_in(self._lower, listed())))

    def digits_match(self, pattern: str) -> Array:
        """Return which cells match a regular expression, apart from their unit."""
        return self._once(("digits", pattern), lambda: _matches(self._parts[0], pattern))

    def fits(self, mark: str) -> Array:
        """Return which cells are numbers if this is the decimal mark."""
        return self.digits_match(_FORMS[mark])

    def values(self, mark: str) -> Array:
        """Return the numbers as written, or NaN. `mark` settles the cells that have either."""
        return self._once(("values", mark), partial(self._parse, mark))

    @property
    def units(self) -> Array:
        """Each cell's unit, which may be empty."""
        return self._parts[1]

    def _once(self, key: object, find: Callable[[], Array]) -> Array:
        if key not in self._found:
            self._found[key] = find()
        return self._found[key]

    def _parse(self, mark: str) -> Array:
        values = np.full(len(self._cells), np.nan)
        other = OTHER_MARK[mark]
        for used, cells in ((other, self.fits(other) & ~self.fits(mark)), (mark, self.fits(mark))):
            grouped = self._parts[0].filter(cells)
            digits = pc.replace_substring_regex(grouped, f"[{OTHER_MARK[used]} ']", "")
            values[cells] = pc.replace_substring(digits, used, ".").cast(pa.float64()).to_numpy()
        return values

    @cached_property
    def _lower(self) -> pa.StringArray:
        return pc.utf8_lower(self._cells)

    @cached_property
    def _parts(self) -> tuple[pa.StringArray, Array]:
        """The cells without their units, and those units."""
        units = np.full(len(self._cells), "", object)
        is_plain = _matches(self._cells, r"^[-+\d.,eE]*$")
        to_split = ~is_plain & (pc.utf8_length(self._cells).to_numpy() <= _LONGEST)
        if not to_split.any():
            return self._cells, units
        cells = self._cells.filter(to_split).to_pylist()
        digits, units[to_split] = zip(*map(_split, cells), strict=True)
        return pc.replace_with_mask(self._cells, to_split, pa.array(digits, pa.string())), units


@dataclass(frozen=True, eq=False)
class Numerals:
    """One column's `span` of some texts. What is said of a cell depends on no other.

    A cell that is not `known` is no number, whatever it says.
    """

    texts: Texts
    span: slice
    known: Array

    @cached_property
    def fits(self) -> dict[str, Array]:
        """By decimal mark, the cells that are numbers if the file uses it."""
        return {mark: self.texts.fits(mark)[self.span] & self.known for mark in OTHER_MARK}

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
    def bare(self) -> Array:
        """Which cells are numbers without a unit."""
        return np.asarray(self.are_numbers & (self.texts.units[self.span] == ""))

    @cached_property
    def units(self) -> dict[str, list[int]]:
        """By unit, the places of the numbers that name it."""
        names = self.texts.units[self.span]
        units = dict[str, list[int]]()
        for place in np.flatnonzero(self.are_numbers & ~self.bare).tolist():
            units.setdefault(names[place], []).append(place)
        return units

    def factors(self, target: str) -> Array:
        """Return what turns each cell into this unit: 1 for a bare number, and else perhaps NaN."""
        factors = np.where(self.bare, 1.0, np.nan)
        for unit, places in self.units.items():
            factors[places] = factor_between(unit, target)
        return factors

    def values(self, mark: str) -> Array:
        """Return the numbers as written, or NaN. `mark` settles the ambiguous cells."""
        return np.where(self.known, self.texts.values(mark)[self.span], np.nan)

    def digits_match(self, pattern: str) -> Array:
        """Return which cells match a regular expression, apart from their unit."""
        return self.texts.digits_match(pattern)[self.span]


def _split(cell: str) -> tuple[str, str]:
    """Return a cell's digits and its unit, or the cell and nothing if it has no such form."""
    plain = unicodedata.normalize("NFKC", cell)  # full-width digits, and narrow spaces
    found = _WITH_UNIT.fullmatch(plain.translate(_TYPESET))
    if not found:
        return cell, ""
    unit = "".join(found[part] or "" for part in ("before", "sign", "word"))
    return found["minus"] + found["digits"], unit


def _matches(cells: pa.StringArray, pattern: str) -> Array:
    return as_mask(pc.match_substring_regex(cells, pattern))
