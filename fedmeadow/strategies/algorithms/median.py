"""The method `median`."""

from functools import partial
from pathlib import Path

import numpy as np

from fedmeadow.strategies.aggregation.coordinate_wise import CoordinateWise
from fedmeadow.strategies.contract.declaration import ANY_TASK, READS_SINGLE_UPDATES, Declaration
from fedmeadow.strategies.contract.part import Part, Slot


class Median(Part):
    """Coordinate-wise median (Yin et al., 2018): it holds while most clients are honest."""

    name = "median"
    declares = Declaration(
        tasks=ANY_TASK, private_under=("example",), why_not_private=READS_SINGLE_UPDATES
    )
    slots = frozenset({Slot.WEIGHTS, Slot.COMBINE})

    def make_reducer(self, scratch: Path | None) -> CoordinateWise:
        return CoordinateWise(partial(np.median, axis=0), scratch)
