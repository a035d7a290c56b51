"""Coordinate-wise median (Yin et al., 2018): it holds while most clients are honest."""

from functools import partial
from pathlib import Path

import numpy as np

from fedmeadow.strategies.aggregation.coordinate_wise import CoordinateWise
from fedmeadow.strategies.contract.part import Part, Slot


class Median(Part):
    name = "median"
    slots = frozenset({Slot.WEIGHTS, Slot.COMBINE})

    def make_reducer(self, scratch: Path | None) -> CoordinateWise:
        return CoordinateWise(partial(np.median, axis=0), scratch)
