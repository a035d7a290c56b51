"""What the server and the nodes tell each other about a run, as opposed to a round."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from fedmeadow.common.config import Experiment, Precision
from fedmeadow.common.data.source import MOST_CLASSES
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.site_names import check_name

BRIEF = "brief"
ROSTER = "roster"
CARD = "card"

Name = Annotated[str, AfterValidator(check_name)]


class Brief(BaseModel, frozen=True):
    """Rides on every pack, so that any node can serve any client without a memory of its own."""

    start: str  # new for every start, so that a warm worker never reuses another run's data
    experiment: Experiment
    state_folder: str = ""  # where simulated clients keep their state
    # For real sites: the folder of this run's state, and the model that they have agreed on.
    run: Name = "unnamed"
    model: ModelSpec | None = None


class Roster(BaseModel, frozen=True):
    """The federation. It is all the server learns about the data before round 1."""

    samples: dict[str, int]  # training examples, by client name
    limits: dict[str, float]  # the largest width that each client will run
    domains: list[str]
    homes: dict[str, str]  # the domain of each client that has only one
    model: ModelSpec
    precision: Precision
    device: str
    data_digest: str
    notes: list[str]


class Card(BaseModel, frozen=True):
    """A real site's description of itself. The server makes the roster from these."""

    name: Name
    version: str = Field(max_length=40)
    classes: list[Annotated[str, Field(max_length=255)]] = Field(max_length=MOST_CLASSES)
    samples: int = Field(ge=0, lt=2**40)
    native_size: int = Field(ge=1)
    channels: int = Field(ge=1, le=3)
    limit: float = Field(gt=0, le=1)
    precision: Precision
    device: str = Field(pattern="^(cpu|cuda|mps)$")
    data_digest: str = Field(max_length=64)
