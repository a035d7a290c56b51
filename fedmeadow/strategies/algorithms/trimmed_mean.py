"""The method `trimmed-mean`."""

import math
from pathlib import Path

import numpy as np
from pydantic import Field

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.table import Table
from fedmeadow.strategies.aggregation.coordinate_wise import CoordinateWise
from fedmeadow.strategies.contract.declaration import ANY_TASK, READS_SINGLE_UPDATES, Declaration
from fedmeadow.strategies.contract.part import Part, Slot


class TrimmedMean(Part):
    """Trimmed mean (Yin et al., 2018): for each entry, drop the highest and the lowest values."""

    name = "trimmed-mean"
    declares = Declaration(
        tasks=ANY_TASK, private_under=("example",), why_not_private=READS_SINGLE_UPDATES
    )
    slots = frozenset({Slot.WEIGHTS, Slot.COMBINE})

    class Options(Table):
        trim: float = Field(0.2, gt=0, lt=0.5)
        """The share of the clients to drop at each end."""

    options: Options

    def make_reducer(self, scratch: Path | None) -> CoordinateWise:
        return CoordinateWise(self._trimmed_mean, scratch)

    def _trimmed_mean(self, values: Array) -> Array:
        """Return the trimmed mean. From three clients up, it drops at least one on each side."""
        count = len(values)
        cut = min(max(math.floor(self.options.trim * count + 1e-9), 1), (count - 1) // 2)
        return np.asarray(np.sort(values, axis=0)[cut : count - cut].mean(0))
