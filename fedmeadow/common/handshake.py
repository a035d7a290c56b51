"""What the server and the nodes tell each other about a run, as opposed to a round."""

from pydantic import BaseModel

from fedmeadow.common.config import Experiment, Precision
from fedmeadow.common.models.spec import ModelSpec

BRIEF = "brief"
ROSTER = "roster"


class Brief(BaseModel, frozen=True):
    """Rides on every pack, so that any node can serve any client without a memory of its own."""

    run: str  # new for every start, so that a warm worker never reuses another run's data
    experiment: Experiment
    state_folder: str  # where simulated clients keep their state


class Roster(BaseModel, frozen=True):
    """A node's description of the federation. It is all the server learns about the data."""

    samples: dict[str, int]  # training examples, by client name
    limits: dict[str, float]  # the largest width that each client will run
    domains: list[str]
    homes: dict[str, str]  # the domain of each client that has only one
    model: ModelSpec
    precision: Precision
    device: str
    data_digest: str
    notes: list[str]
