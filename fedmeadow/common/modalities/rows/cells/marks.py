"""Which decimal mark a cell such as 1,234 has. Every other cell shows its mark by itself."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.rows.cells.numbers import OTHER_MARK, Numerals
from fedmeadow.common.modalities.rows.cells.rules import Decimal

_FEW_CELLS = 5
_FEW_IN = 20  # one cell in so many ambiguous ones
_NOTHING_SHOWS = "nothing shows whether that has decimals or thousands"


class UnsettledMarkError(Exception):
    """The mark is in doubt. The text ends a sentence on the first ambiguous cell."""


def marks_shown(numerals: Numerals, counts: Array) -> Counter[str]:
    """Count the cells that show each mark, where each distinct cell occurs `counts` times."""
    return +Counter({mark: int(counts[cells].sum()) for mark, cells in numerals.shows.items()})


@dataclass(frozen=True)
class AmbiguousCells:
    """One column of one file, which has cells that are another number with each mark.

    Attributes:
        numerals: The column's distinct cells.
        counts: How often the file has each of them.
        separator: The file's, or nothing if it stores numbers as numbers.
        shown_in_table: Counts the cells that show each mark in all columns of numbers.
    """

    numerals: Numerals
    counts: Array
    separator: str
    shown_in_table: Callable[[], Counter[str]]

    @property
    def are_stored_numbers(self) -> bool:
        """Whether they have a point for that reason, whatever a key or a model says."""
        return not self.separator and not self.counts[self.numerals.digits_match(",")].any()

    def inferred_mark(self, weighs: bool = True) -> str:
        """Return the mark that the other cells show. If it `weighs` them, a few are no proof."""
        shown = self._shown()
        if len(shown) > 1:
            raise UnsettledMarkError("other cells have both a decimal point and a decimal comma")
        if not shown:
            return self._usual_mark()
        [mark] = shown
        if weighs and self._is_a_slip(mark):
            raise UnsettledMarkError(f'too few cells show that "{mark}" stands before the decimals')
        return mark

    def stored_mark(self, stored: Decimal) -> str:
        """Return a model's mark. Other cells can cast doubt on it, but never change it."""
        if stored == "both":
            raise UnsettledMarkError("the model's sites differed in their decimal mark")
        shown = self._shown()
        if stored == "auto" and not shown:
            return self._usual_mark()
        mark = "." if stored == "auto" else stored
        if OTHER_MARK[mark] in shown:
            raise UnsettledMarkError(f'other cells contradict the model\'s decimal mark, "{mark}"')
        if mark == "," and not self.separator and self._any_has(r"\."):
            raise UnsettledMarkError(_NOTHING_SHOWS)  # it may be a text, or a stored number
        return mark

    def _shown(self) -> Counter[str]:
        in_column = marks_shown(self.numerals, self.counts)
        return in_column or (self.shown_in_table() if self.separator else Counter())

    def _is_a_slip(self, mark: str) -> bool:
        """Say whether very few cells show the mark, against the separator or the other columns."""
        in_table = self.shown_in_table() | marks_shown(self.numerals, self.counts)
        ambiguous = self.counts[self.numerals.ambiguous].sum()
        are_few = in_table[mark] < min(ambiguous, max(_FEW_CELLS, ambiguous / _FEW_IN))
        usual = "," if self.separator == ";" else "."
        return bool(are_few and (mark != usual or in_table[OTHER_MARK[mark]] > in_table[mark]))

    def _usual_mark(self) -> str:
        """Return the point, unless the cells may well group thousands."""
        fits = self.numerals.fits
        has_whole = self.counts[fits["."] & fits[","] & ~self.numerals.ambiguous].any()
        # A program that writes 1.200 for 1.2 also writes 950.000.
        if self.separator == ";" or self._any_has(",") or (has_whole and self._any_has("0$")):
            raise UnsettledMarkError(_NOTHING_SHOWS)
        return "."

    def _any_has(self, pattern: str) -> bool:
        found = self.numerals.ambiguous & self.numerals.digits_match(pattern)
        return bool(self.counts[found].any())
