"""Reading a column of measurements."""

from typing import ClassVar, Self

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.labels import Labels
from fedmeadow.common.tasks.targets import Targets

_FAR = 10  # times as far from the median as all nearer targets
_FEWEST = 10  # examples, for their usual range to show


class Measurements(Targets):
    """One finite number an example, in the user's own unit."""

    task = "regression"
    defaults: ClassVar = {
        "method": "fedavg+ridge",  # where clients' targets differ, the trained head is poor
        "train.epochs": 3,  # a number takes more steps to fit than a class does
        "train.clip": 1.0,  # a squared error's gradient has no bound
    }

    @classmethod
    def read(cls, labels: Labels, data: Data, notices: Notices) -> Self:
        values = labels.as_numbers(data)
        far = _far_from_the_rest(values)
        if far.any():
            row = int(far.argmax())
            usual = values[~far]
            notices.doubt(
                f"{labels.where(row)}: the label {labels.cells[row]!r:.40} lies far from the usual "
                f"ones, which run from {usual.min():.4g} to {usual.max():.4g}, so it would decide "
                f"the model and its scores. Examples that far: {far.sum():,}. If it is a slip, is "
                'in another unit or means "not known", mend or remove them. If it is true, predict '
                "a logarithm, or set data.strict = false."
            )
        return cls(["prediction"], values)


def _far_from_the_rest(values: Array) -> Array:
    """Return a mask of the values beyond a wide gap. A long tail without one is ordinary."""
    if len(values) < _FEWEST:
        return np.zeros(len(values), bool)
    distances = np.abs(values.astype(np.float64) - np.median(values))
    outer = np.unique(distances[(distances >= np.median(distances)) & (distances > 0)])
    # Where most values are equal, the nearest of the others may be a tiny step away.
    outer = outer[min(_FEWEST, len(outer) // 4) :]
    beyond_a_gap = outer[1:][outer[1:] > _FAR * outer[:-1]]
    return np.asarray(distances >= beyond_a_gap.min(initial=np.inf))
