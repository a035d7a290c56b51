"""A site's figures on a column, from which no fewer than five patients can be singled out.

A later run tells the server the exact figures of the training rows. Exact figures of the whole
cohort would then give those of its few test patients, by subtraction. So every count is rounded,
whether or not anything is withheld, and so is a mean that few patients could move.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.cohort.figures import Count, Marks, Moments
from fedmeadow.common.modalities.patients import FEW_VALUES, Patients

_FINEST = 30  # a mean is given to at least this fraction of the deviation, if it may be
_MANY = 10  # times the floor: of so many patients, a fifth is hardly ever too few
_LARGEST = 1e18  # the squares of larger numbers do not fit into a sum


@dataclass(frozen=True)
class Counts:
    """The rows of a column.

    Attributes:
        missing: Those that lack a value.
        rare: Those with any value that too few patients have.
        common: Those with each other value, by its place.
        most_hidden: The most rows that one rare value can have.
    """

    missing: Count
    rare: Count
    common: dict[int, Count]
    most_hidden: int


@dataclass(frozen=True)
class Rounding(Patients):
    """The patients of a cohort. `trained` marks the rows that a run reports on."""

    trained: Array

    def common(self, places: Array) -> list[int]:
        """Return the values that enough patients have. `places` has each row's, or -1 for none."""
        known = places >= 0
        if not known.any():
            return []
        return np.flatnonzero(self.by_code(places[known], known) >= self.fewest).tolist()

    def counts(self, places: Array) -> Counts:
        """Count the rows of each value.

        The largest count is not rounded from its own rows. It is what the others leave of the
        total, so that together with the total it says nothing more of them.
        """
        common = self.common(places)
        cells = [places < 0, (places >= 0) & ~np.isin(places, common)]
        cells += [places == value for value in common]
        counts = [self._rounded(rows) for rows in cells]
        met = [cell for cell, count in enumerate(counts) if count.low >= self.fewest]
        # By the training rows, since to tell which is the largest would narrow the others down.
        largest = max(met, key=lambda cell: (cells[cell] & self.trained).sum())
        total = len(places)
        others = np.sum(counts[:largest] + counts[largest + 1 :], axis=0)
        estimate, most, least = (total - others).tolist()
        counts[largest] = Count(max(estimate, self.fewest), max(least, self.fewest), most)
        certain = sum(counts[cell].low for cell in met if cell != largest) + self.fewest
        held = sum(count.high > 0 for count in counts)
        if total - certain < self.fewest - 1:
            # So few rows are left over that a withheld count could have only some of its values.
            counts = [Count(total // held, 0, total) if count.high else count for count in counts]
        by_value = dict(zip(common, counts[2:], strict=True))
        return Counts(counts[0], counts[1], by_value, self._most_hidden)

    def moments(self, numbers: Array, rows: float) -> tuple[Moments, Marks]:
        """Return the rounded mean and deviation of a column, as sums over so many `rows`."""
        known = ~np.isnan(numbers)
        if not known.any():
            return Moments(), Marks()
        kept = self.without_far_values(numbers, known)
        values, repeats = np.unique(numbers[kept], return_counts=True)
        is_countable = 1 < len(values) <= FEW_VALUES
        differing = kept & (numbers != values[repeats.argmax()])
        is_telling = is_countable or self.is_rare(differing) or self.is_mostly_one(kept)
        if is_telling or not self.is_met(kept) or np.abs(values).max() > _LARGEST:
            return Moments(), Marks(withheld=1)
        marks = Marks(
            trimmed=int((known & ~kept).any()), negative=int(self.is_met(kept & (numbers < 0)))
        )
        if len(values) == 1:
            marks = marks._replace(constant=int(not marks.trimmed))
            return Moments.of(rows, float(values[0]), 0, 0), marks
        # Exact sums do not depend on the order of the rows.
        count = int(kept.sum())
        mean = math.fsum(numbers[kept]) / count
        deviation = math.sqrt(math.fsum(np.square(numbers[kept] - mean)) / (count - 1))
        grain = min(10.0 ** math.floor(math.log10(deviation / _FINEST)), 1.0)
        if self._could_isolate(differing):
            departures = np.abs(numbers[kept] - np.median(numbers[kept]))
            departure = np.median(departures[departures > 0])
            grain = max(grain, round_step(self.step * departure / count))
        mean, deviation = (round(number / grain) * grain for number in (mean, deviation))
        return Moments.of(rows, mean, deviation, grain), marks

    def _could_isolate(self, rows: Array) -> bool:
        """Say whether few of these patients are held out, by this split or perhaps by another."""
        is_small = self.among(rows) < _MANY * self.fewest
        return is_small or self.is_rare(rows & ~self.trained)

    def _rounded(self, rows: Array) -> Count:
        if not rows.any():
            return Count()
        if not self.is_met(rows):
            return Count(self.step / 2, 1, self._most_hidden)
        half = self.step // 2
        nearest = (int(rows.sum()) + half) // self.step * self.step
        low = max(nearest - half, self.fewest)
        return Count(max(nearest, low), low, nearest - half + self.step - 1)

    @cached_property
    def _most_hidden(self) -> int:
        """A bound on the rows of too few patients, which does not depend on who they are."""
        sizes = np.sort(np.unique(self.patients, return_counts=True)[1])
        return math.ceil(int(sizes[-self.fewest :].sum()) / self.step) * self.step - 1


def round_step(least: float) -> float:
    """Return the smallest of the steps 1, 2, 5, 10, 20 and so on that is at least so large."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * 0.999999)
