"""What is stored and sent about a model's inputs. Nothing here needs PyTorch or Arrow."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from fedmeadow.common.config.data_table import Data, Kind
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.notices import Notices


class InputReport(BaseModel, frozen=True):
    """What a source, a client or a site says of its inputs, so that all can agree on a spec."""

    kind: ClassVar[Kind]

    def change_since(self, earlier: Self) -> str | None:
        """Name what differs from an earlier report on the same data, if a run depends on it."""
        return None


class InputSpec(BaseModel, frozen=True):
    """The agreed form of a model's inputs. It is the modality's part of `ModelSpec`.

    Attributes:
        kind: The modality's value of `data.kind`.
        counted: The keys of `Inputs.count`, which a run's summary adds up over the clients.
    """

    kind: ClassVar[Kind]
    counted: ClassVar[tuple[str, ...]] = ()

    @property
    def has_shares(self) -> bool:
        """Whether it holds shares of the training examples, as the clients counted them."""
        return False

    @abstractmethod
    def as_report(self) -> InputReport:
        """Return the report of a site whose examples may have no say in it, as under a budget."""

    def is_as_declared(self, experiment: Experiment) -> bool:
        """Say whether it reads the columns of `data.columns`, if that settles them all."""
        return not experiment.data.columns

    def reading(self, data: Data) -> Data:
        """Return `data`, with what the training has settled about how to read a source."""
        return data

    def data_keys(self) -> dict[str, Any]:
        """Return the keys of [data] that show inputs to a backbone as this model learnt them."""
        return {}

    def upgraded(self, file_format: int) -> Self:
        """Return the spec as it was meant by a model file of this format."""
        return self

    def note_losses(self, reports: Iterable[Any], notices: Notices) -> None:
        """Say what the model does not see of the inputs that these reports describe."""

    def note_counts(self, counts: Mapping[str, int], notices: Notices) -> None:
        """Say what the totals of `Inputs.count` mean."""

    def check_counts(self, counts: Mapping[str, int], examples: int) -> None:
        """Raise ExperimentError if those totals show that the model cannot read so many inputs."""
