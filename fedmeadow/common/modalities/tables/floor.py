"""A client's report on its columns, in which no figure stands for fewer than five patients.

A count that is merely left out can be had by subtraction. So the report is that of a table in
which the few patients have their column's usual value, and it says only that there are such.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.modalities.patients import FEW_VALUES, Patients, lower_median
from fedmeadow.common.modalities.tables.spec import LONGEST_NAME, ColumnSummary, code_of
from fedmeadow.common.names.spelling import category_key

_MOST_CODES = 10  # different whole numbers, for a column's to be counted one by one
_SMALL_UNIT = 1e-3
_MISSING = "missing"
_UNNAMED = "unnamed"

# What a cell is counted as: a number, a category's place, `_MISSING` or `_UNNAMED`.
Tally = dict[float | str, int]


@dataclass(frozen=True)
class Shown:
    """A column as its report may show it."""

    tally: Tally = field(default_factory=dict)  # its rows, if they can be counted by value
    numbers: Array | None = None  # or its known numbers; then the tally has only its gaps
    names: Sequence[str] = ()  # of its categories
    has_rare_values: bool = False
    has_rare_gaps: bool = False
    magnitude: float = 0.0
    codes: Tally = field(default_factory=dict)  # its rows by number, if those are a few whole ones


@dataclass(frozen=True)
class Floor(Patients):
    """The patients of a client's training rows."""

    def report(self, columns: Sequence[tuple[ColumnSummary, Shown]]) -> list[ColumnSummary]:
        """Add each column's figures to its blank summary.

        Columns may add up to each other, as do the yes-or-no columns for the answers to one
        question. So if anything is withheld, every figure is rounded to some patients' rows.
        """
        withholds = any(shown.has_rare_values or shown.has_rare_gaps for _, shown in columns)
        step = self.step if withholds else 1
        return [_summary(blank, shown, step, self.fewest) for blank, shown in columns]

    def of_nothing(self) -> Shown:
        """Show a column that has no value to report."""
        return Shown({_MISSING: len(self.patients)}) if self._has_enough else Shown()

    def of_categories(self, names: Sequence[str], places: Array, named: bool) -> Shown:
        """Show a column whose `places` are those of its cells among `names`, or -1 for a gap.

        Unless it may be `named`, not even a common category is.
        """
        known = places >= 0
        if not self.is_met(known):
            return self._of_too_few(known)
        is_common = named & (self.by_code(places[known], known) >= self.fewest)
        is_rare = known & ~is_common[np.maximum(places, 0)]
        tally = _tally(places[known & ~is_rare])
        withheld = {_UNNAMED: is_rare, _MISSING: ~known}
        for cell, rows in withheld.items():
            if self.is_met(rows):
                tally[cell] = int(rows.sum())
        answers = [cell for cell in tally if cell != _MISSING]
        # A tie goes by name, since the places follow the order of the rows.
        usual = max(answers, key=lambda cell: (tally[cell], _name_of(cell, names)))
        tally[usual] += len(places) - sum(tally.values())
        return Shown(
            tally,
            names=names,
            has_rare_values=self.is_rare(is_rare),
            has_rare_gaps=self.is_rare(~known),
        )

    def of_numbers(self, numbers: Array) -> Shown:
        """Show a column of numbers, or of yes and no. A gap is NaN."""
        known = ~np.isnan(numbers)
        if not self.is_met(known):
            return self._of_too_few(known)
        has_rare_gaps = self.is_rare(~known)
        gaps = int((~known).sum()) if self.is_met(~known) else 0
        tally: Tally = {_MISSING: gaps} if gaps else {}
        kept = self._without_rare_values(numbers, self.without_far_values(numbers, known))
        if not self.is_met(kept) or self.is_mostly_one(kept):
            tally[_UNNAMED] = len(numbers) - gaps
            size = math.sqrt(np.square(numbers[known]).mean())
            magnitude = 10.0 ** round(math.log10(size)) if size else 0.0
            return Shown(
                tally, has_rare_values=True, has_rare_gaps=has_rare_gaps, magnitude=magnitude
            )
        usual = lower_median(numbers[kept])
        filling = np.full(len(numbers) - gaps - kept.sum(), usual)
        shown = np.concatenate([numbers[kept], filling])
        is_counted = len(np.unique(shown)) <= FEW_VALUES
        has_rare_values = bool((known & ~kept).any())
        magnitude = 1.0 if (numbers[known] % 1 == 0).all() else _SMALL_UNIT
        return Shown(
            tally | _tally(shown) if is_counted else tally,
            numbers=None if is_counted else shown,
            has_rare_values=has_rare_values,
            has_rare_gaps=has_rare_gaps,
            magnitude=magnitude if has_rare_values and not np.ptp(shown) else 0.0,
            codes=_tally(shown) if self._are_codes(numbers, kept) else {},
        )

    def _are_codes(self, numbers: Array, kept: Array) -> bool:
        """Say whether the kept rows hold a few whole numbers, each of enough patients."""
        if (numbers[kept] % 1).any():
            return False
        values, codes = np.unique(numbers[kept], return_inverse=True)
        if len(values) > _MOST_CODES or np.abs(values).max() >= 1e6:
            return False
        return bool(self.by_code(codes, kept).min() >= self.fewest)

    def _of_too_few(self, known: Array) -> Shown:
        if not (known.any() and self._has_enough):
            return self.of_nothing()
        return Shown(has_rare_values=True, has_rare_gaps=True)

    def _without_rare_values(self, numbers: Array, kept: Array) -> Array:
        """A rare value stays only among so many others that the sums do not tell its count."""
        values, codes = np.unique(numbers[kept], return_inverse=True)
        is_rare = np.zeros_like(kept)
        is_rare[kept] = self.by_code(codes, kept)[codes] < self.fewest
        if len(values) > FEW_VALUES and self.is_met(is_rare):
            return kept
        common: Array = kept & ~is_rare
        return common

    @property
    def _has_enough(self) -> bool:
        return self.count >= self.fewest


def _tally(cells: Array) -> Tally:
    values, counts = np.unique(cells, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _name_of(cell: float | str, names: Sequence[str]) -> str:
    if isinstance(cell, str):
        return ""
    return f"{category_key(names[int(cell)])}\0{names[int(cell)]}" if names else str(cell)


def _summary(blank: ColumnSummary, shown: Shown, step: int, fewest: int) -> ColumnSummary:
    tally = dict(shown.tally)
    if shown.numbers is not None:
        tally[_UNNAMED] = len(shown.numbers)
    tally = _rounded(tally, shown.names, step, fewest)
    missing = tally.pop(_MISSING, 0)
    known = sum(tally.values())
    counted = {value: rows for value, rows in tally.items() if not isinstance(value, str)}
    sums = None
    categories = {}
    if shown.names:
        # In the order of the rows, the first would be the first patient's.
        for place in sorted(counted, key=lambda place: _name_of(place, shown.names)):
            categories[shown.names[int(place)][:LONGEST_NAME]] = counted[place]
    elif shown.numbers is not None:
        sums = _sums_of_numbers(shown.numbers, known, step)
    elif counted:
        sums = _sums_of_counts(counted)
    figures = {
        "codes": _codes(shown, counted, known, step, fewest),
        "known": known,
        "missing": missing,
        "sums": sums,
        "categories": categories,
        "has_rare_values": shown.has_rare_values,
        "has_rare_gaps": shown.has_rare_gaps,
        "magnitude": shown.magnitude,
    }
    return ColumnSummary.model_validate(blank.model_dump() | figures)


def _codes(
    shown: Shown, counted: Mapping[float, int], known: int, step: int, fewest: int
) -> dict[str, int]:
    """Return the rows of each code, as the sums have them or else rounded in the same way."""
    if not shown.codes:
        return {}
    if counted:
        return {code_of(code): rows for code, rows in counted.items()}
    rounded = _rounded(shown.codes, (), step, fewest)
    largest = max(rounded, key=rounded.__getitem__)
    rounded[largest] += known - sum(rounded.values())  # `known` is rounded too
    if rounded[largest] < fewest:
        return {}
    return {code_of(float(code)): rows for code, rows in rounded.items()}


def _rounded(tally: Tally, names: Sequence[str], step: int, fewest: int) -> Tally:
    """Round the counts down, and give the largest what is left, so that they still add up."""
    if not tally:
        return {}
    largest = max(tally, key=lambda cell: (tally[cell], _name_of(cell, names)))
    rounded = {cell: max(rows - rows % step, fewest) for cell, rows in tally.items()}
    rounded[largest] += sum(tally.values()) - sum(rounded.values())
    return rounded


def _sums_of_counts(counted: Mapping[float, int]) -> tuple[float, float]:
    total = math.fsum(value * rows for value, rows in counted.items())
    squares = math.fsum(value * value * rows for value, rows in counted.items())
    return total, squares


def _sums_of_numbers(numbers: Array, known: int, step: int) -> tuple[float, float]:
    """With a `step`, the sum is rounded to about as many deviations."""
    if step == 1:
        return math.fsum(numbers), math.fsum(np.square(numbers))
    # Exact sums do not depend on the order of the rows.
    mean = math.fsum(numbers) / len(numbers)
    deviation = math.sqrt(math.fsum(np.square(numbers - mean)) / len(numbers))
    deviation = float(f"{deviation:.2g}") or _SMALL_UNIT
    grain = step * 2.0 ** round(math.log2(deviation))
    total = round(mean * known / grain) * grain
    return total, total * total / known + known * deviation**2
