"""What the steps share that fit a model's backbone before round 1."""

from typing import ClassVar

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.components.heads.class_floor import FloorOptions, SumsByClass


class FittingStep(SumsByClass):
    """A part that a model runs by itself, and that no `method` may list.

    Attributes:
        architecture: The value of `model.name` that runs it.
    """

    architecture: ClassVar[str]
    Options = FloorOptions

    def require(self, experiment: Experiment, real: bool) -> None:
        raise InputError(
            f"'{self.name}' is no method. model.name = \"{self.architecture}\" runs it."
        )
