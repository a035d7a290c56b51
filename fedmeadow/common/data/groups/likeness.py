"""The test that finds a repeated unit, such as a patient, by how alike its rows are.

Each trial takes a row, another row with the same value, and a row with the next value. A patient's
rows are far closer to each other than to the next patient's. Those of an age are no closer than to
the next age's, and a category such as a ward or a breed explains too little of most columns.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from fedmeadow.common.arrays import Array

_FEWEST_TRIALS = 16
_FEWEST_VALUES = 4
_FEWEST_COLUMNS = 4
_EVENNESS = 0.3  # patients have similar numbers of rows, and most categories do not
_STANDARD_ERRORS = 4  # so that chance passes none of thousands of columns


class Trials(NamedTuple):
    """Rows to compare, as three arrays with an entry for each trial."""

    row: Array
    same: Array  # another row with the same value
    next: Array  # a row with the next value


@dataclass(frozen=True)
class Likeness:
    """How alike the rows of one value are, in each of some columns.

    Attributes:
        gains: By trial and column, how much closer the same value's row is than the next value's,
            as a share of the column's variance.
        within: By column, the share of the variance that lies among the rows of one value.
    """

    gains: Array
    within: Array

    @classmethod
    def of(cls, columns: Array, trials: Trials) -> Self:
        """Compare the rows of `columns`, each of which has the variance 1."""
        row = columns[trials.row]
        to_same = np.square(row - columns[trials.same]) / 2
        to_next = np.square(row - columns[trials.next]) / 2
        return cls(to_next - to_same, to_same.mean(0))

    @classmethod
    def of_classes(cls, classes: Array, trials: Trials) -> Self:
        """Compare the rows of one column of classes, which are either equal or not."""
        by_chance = max(1 - 1 / effective_count(classes), 1e-9)
        row = classes[trials.row, None]
        to_same = (row != classes[trials.same, None]) / by_chance
        to_next = (row != classes[trials.next, None]) / by_chance
        return cls(to_next - to_same, to_same.mean(0))

    @cached_property
    def explained(self) -> Array:
        """By column, the share of the variance that the value explains and the next does not."""
        # Among few values, the next may happen to be farther away than a random one.
        shares: Array = np.minimum(self.gains.mean(0), 1)
        return shares

    def share(self, chosen: Array, fewest: int = _FEWEST_COLUMNS) -> float:
        """Return the mean share over the `chosen` columns, or 0 if chance could have given it.

        If they are under `fewest`, the rest count as 0, since one or two may describe the value.
        """
        if not chosen.any() or not _exceeds_chance(self.gains[:, chosen].sum(1)):
            return 0.0
        return float(self.explained[chosen].sum() / max(np.count_nonzero(chosen), fewest))

    def is_beyond_chance(self) -> bool:
        """Say whether the rows of one value are alike at all, in one column or in all together."""
        return bool(_exceeds_chance(np.column_stack([self.gains, self.gains.sum(1)])).any())

    def constant(self, tolerance: float = 0.05) -> Array:
        """Return which columns are all but constant for one value, and differ for the next."""
        constant: Array = self.within <= tolerance
        if constant.any():
            constant &= (self.explained > 0.4) & _exceeds_chance(self.gains)
        return constant


def effective_count(codes: Array) -> float:
    """Return the number of values, where those with few rows count less."""
    sizes = np.bincount(codes[codes >= 0])
    return float(sizes.sum() ** 2 / max(np.square(sizes).sum(), 1))


def draw_trials(codes: Array, most: int, rng: Generator) -> Trials | None:
    """Return trials for values that are numbered in their order, with -1 for a row without one.

    There are none if the values are too few, too uneven or too seldom repeated to be units.
    """
    rows = rng.permutation(np.flatnonzero(codes >= 0))
    rows = rows[np.argsort(codes[rows], kind="stable")]
    starts = np.flatnonzero(np.diff(codes[rows], prepend=-1))
    sizes = np.diff(starts, append=len(rows))
    if len(sizes) < _FEWEST_VALUES or effective_count(codes) < _EVENNESS * len(sizes):
        return None
    values = np.repeat(np.arange(len(sizes)), sizes)
    repeated = np.flatnonzero(values[:-1] == values[1:])
    if len(repeated) < _FEWEST_TRIALS:
        return None
    places = rng.permutation(repeated)[:most]
    following = values[places] + 1
    following[following == len(sizes)] -= 2  # the last value has only the one before it
    others = starts[following] + rng.integers(sizes[following])
    return Trials(rows[places], rows[places + 1], rows[others])


def standardised(columns: Array, strata: Array | None = None) -> Array:
    """Return the columns' ranks with the variance 1, or zeros for a column that hardly varies.

    With `strata`, what those explain is taken out, since the rows of a class are alike anyway.
    """
    ranks: Array = np.zeros(columns.shape)
    for place, column in enumerate(columns.T):
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        if counts.max() < 0.95 * len(column):
            ranks[:, place] = (np.cumsum(counts) - counts / 2)[codes]
    if strata is not None:
        _, codes, counts = np.unique(strata, return_inverse=True, return_counts=True)
        sums = np.zeros((len(counts), ranks.shape[1]))
        np.add.at(sums, codes, ranks)
        ranks -= (sums / counts[:, None])[codes]
    spread = ranks.std(0)
    scaled: Array = ranks / np.where(spread > 1e-6, spread, np.inf)
    return scaled


def _exceeds_chance(gains: Array) -> Array:
    exceeds: Array = gains.mean(0) > _STANDARD_ERRORS * gains.std(0) / np.sqrt(len(gains))
    return exceeds
