"""Reading a column of measurements."""

from typing import ClassVar, Self

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.labels import Labels
from fedmeadow.common.tasks.targets import Targets


class Measurements(Targets):
    """One finite number an example, in the user's own unit."""

    task = "regression"
    # The gradient of a squared error has no bound, so one far target could ruin a round.
    defaults: ClassVar = {"train.clip": 1.0}

    @classmethod
    def read(cls, labels: Labels, data: Data, notices: Notices) -> Self:
        return cls(["prediction"], labels.as_numbers(data))
