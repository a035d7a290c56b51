"""Reading a column of measurements."""

from typing import ClassVar, Self

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.labels import Labels
from fedmeadow.common.tasks.targets import Targets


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
        return cls(["prediction"], labels.as_numbers(data))
