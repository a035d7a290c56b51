"""The floor under a figure: whether enough patients stand behind some rows."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmeadow.common.arrays import Array

FEW_VALUES = 4  # with no more than this, a count and two sums tell how often each occurs
_FAR = 5  # times as far from the median as the values that enough patients reach


@dataclass(frozen=True)
class Patients:
    """The patients of a client's rows. Its methods take a mask over those rows.

    Attributes:
        patients: By row, the number of its group.
        fewest: How many of them must stand behind a figure.
    """

    patients: Array
    fewest: int

    @cached_property
    def count(self) -> int:
        """How many there are."""
        return int(self._numbered.max(initial=-1)) + 1

    @property
    def step(self) -> int:
        """The rows that `fewest` patients usually have, to which counts are rounded."""
        return self.fewest * round(len(self.patients) / max(self.count, 1))

    def among(self, rows: Array) -> int:
        """Count the patients who have any of these rows."""
        return int(np.count_nonzero(self._rows_of_each(rows)))

    def is_met(self, rows: Array) -> bool:
        """Say whether enough patients stand behind these rows."""
        return self.among(rows) >= self.fewest

    def is_rare(self, rows: Array) -> bool:
        """Say whether some patients stand behind these rows, and too few."""
        return 0 < self.among(rows) < self.fewest

    def is_mostly_one(self, rows: Array) -> bool:
        """Say whether one patient has most of these rows."""
        counts = self._rows_of_each(rows)
        return bool(2 * counts.max() > counts.sum())

    def by_code(self, codes: Array, rows: Array) -> Array:
        """Count the patients who have each code. There is one code for each of the `rows`."""
        if self.count == len(self.patients):
            return np.bincount(codes)
        pairs = codes.astype(np.int64) * self.count + self._numbered[rows]
        return np.bincount(np.unique(pairs) // self.count)

    def without_far_values(self, numbers: Array, rows: Array) -> Array:
        """The sum of squares is little else than the square of a value that is far from all."""
        distances = np.abs(numbers - lower_median(numbers[rows]))
        furthest = np.full(self.count, -1.0)
        np.maximum.at(furthest, self._numbered[rows], distances[rows])
        furthest = furthest[furthest >= 0]
        reach = np.sort(furthest)[-min(self.fewest, math.ceil(len(furthest) / 2))]
        near: Array = rows & (distances <= _FAR * reach)
        return near

    def _rows_of_each(self, rows: Array) -> Array:
        return np.bincount(self._numbered[rows])

    @cached_property
    def _numbered(self) -> Array:
        """By row, its patient's number from 0 on, so that counting them needs no sorting."""
        return np.unique(self.patients, return_inverse=True)[1]


def lower_median(numbers: Array) -> float:
    """Return the middle value, or the lower of two. NumPy's quantile is slow for a few values."""
    middle = (len(numbers) - 1) // 2
    return float(np.partition(numbers, middle)[middle])
