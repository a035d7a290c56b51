"""Cells as numbers, with a decimal point or a decimal comma."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import as_mask

_OTHER_MARK = {".": ",", ",": "."}
_UNIT = r"^\p{Sc}\s*|\s*(%|\p{Sc})$|\s[\pL°][\pL/²³]{0,7}2?$"
_WITH_UNIT = r"^(?P<before>\p{Sc})?\s*[-+\d.,' ]*\d\s*(?P<after>%|\p{Sc}|\s[\pL°].*)?$"


def _form(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[mark]} ']\d{{3}})+"
    return rf"^[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


@dataclass(frozen=True, eq=False)
class Numerals:
    """The distinct cells of one column."""

    cells: pa.StringArray

    @cached_property
    def fits(self) -> dict[str, Array]:
        """By decimal mark, the cells that are numbers if the file uses it."""
        return {mark: _matches(self._bare[0], _form(mark)) for mark in _OTHER_MARK}

    @cached_property
    def are_numbers(self) -> Array:
        """Which cells are numbers with either mark."""
        return self.fits["."] | self.fits[","]

    @cached_property
    def ambiguous(self) -> Array:
        """Which cells are another number with each mark, such as 1,234 and 1.234."""
        return self.fits["."] & self.fits[","] & _matches(self._bare[0], "[.,]")

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks that its other numbers show."""
        return {m for m, other in _OTHER_MARK.items() if (self.fits[m] & ~self.fits[other]).any()}

    def usual_mark(self, separator: str) -> str:
        """Return the point where nothing shows the mark, or nothing if it may group thousands."""
        doubtful = self._bare[0].filter(self.ambiguous)
        whole = (self.fits["."] & self.fits[","] & ~self.ambiguous).any()
        # A program that writes 1.200 for 1.2 also writes 950.000.
        grouped = whole and _matches(doubtful, "0$").any()
        return "" if separator == ";" or grouped or _matches(doubtful, ",").any() else "."

    def values(self, mark: str) -> Array:
        """Return the numbers, with NaN for a cell that is none. `mark` settles the ambiguous."""
        bare, factor = self._bare
        values = np.full(len(self.cells), np.nan)
        other = _OTHER_MARK[mark]
        rows_by_mark = {other: self.fits[other] & ~self.fits[mark], mark: self.fits[mark]}
        for used, rows in rows_by_mark.items():
            digits = pc.replace_substring_regex(bare.filter(rows), f"[{_OTHER_MARK[used]} ']", "")
            values[rows] = pc.replace_substring(digits, used, ".").cast(pa.float64()).to_numpy()
        scaled: Array = values / factor
        return scaled

    @cached_property
    def _bare(self) -> tuple[pa.StringArray, int]:
        """The cells without the one unit that they share, and what that unit divides them by."""
        if _matches(self.cells, r"^[-+\d.,eE]*$").all():
            return self.cells, 1
        cells = pc.utf8_normalize(self.cells, "NFKC")  # full-width digits, and narrow spaces
        for written, meant in (("[\u2212\u2013]", "-"), ("\u2019", "'"), ("^'", "")):
            cells = pc.replace_substring_regex(cells, written, meant)
        cells = pc.replace_substring_regex(cells, r"^-(\p{Sc})", r"\1-")
        found = pc.extract_regex(cells.filter(_matches(cells, "[1-9]")), _WITH_UNIT).drop_null()
        joined = pc.binary_join_element_wise(found.field("before"), found.field("after"), "")
        units = {unit.strip() for unit in pc.unique(joined).to_pylist()}
        # 12 beside 12 % or 12 lb may be another quantity, but not beside $12.
        if len(units - {""}) != 1 or (len(units) > 1 and not _is_money(max(units))):
            return cells, 1
        return pc.replace_substring_regex(cells, _UNIT, ""), 100 if units == {"%"} else 1


def _is_money(unit: str) -> bool:
    return bool(_matches(pa.array([unit]), r"^\p{Sc}$")[0])


def _matches(cells: pa.StringArray, pattern: str) -> Array:
    return as_mask(pc.match_substring_regex(cells, pattern))
