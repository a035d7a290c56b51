"""A method is a `Part`: it overrides the hooks it needs, on the server and on the client."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.config import Table
from fedmeadow.common.examples import Examples
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.training import Plan, Trained


class Slot(Enum):
    """What only one method can decide. The value completes "both set ..."."""

    WEIGHTS = "the clients' weights"
    STEP = "the server's step"


@dataclass(frozen=True)
class Local:
    """A client, as one part sees it."""

    model: Classifier
    examples: Examples  # the training examples
    plan: Plan  # shared by all parts
    classes: int
    received: Arrays = field(default_factory=dict)  # from this part's server half
    sent: Arrays = field(default_factory=dict)  # to it
    private: Arrays = field(default_factory=dict)  # kept on the client's disk, never sent

    def class_counts(self) -> Tensor:
        counts = torch.zeros(self.classes, device=self.examples.device)
        return counts.index_add_(0, self.examples.labels, counts.new_ones(len(self.examples)))


@dataclass(frozen=True)
class Update:
    """One client's checked reply."""

    name: str
    samples: int
    delta: Arrays  # returned minus sent, in float64
    metrics: dict[str, float]
    extras: Arrays


@dataclass(frozen=True)
class Round:
    number: int
    population: int  # all clients, whether or not they took part
    totals: Arrays  # the sum of what this part's client halves sent


class Clients(Protocol):
    """The federation, as a finish sees it."""

    def total(self, question: str, model: Arrays, expected: Shapes, given: Arrays) -> Arrays:
        """The sum of every client's `answer`."""

    def note(self, text: str) -> None:
        """Tell the user, now and in the summary."""


Proceed = Callable[[], Trained]


class Part:
    name: ClassVar[str]
    slots: ClassVar[frozenset[Slot]] = frozenset()
    # True if it acts only after training, so that it can follow any Strategy.
    finish_only: ClassVar[bool] = False
    # True if its client half uses `local.private`.
    keeps_state: ClassVar[bool] = False
    # The method's table in the experiment file, declared as a nested class.
    Options: ClassVar[type[Table]] = Table

    def __init__(self, options: Table | None = None) -> None:
        self.options = options or self.Options()
        self.seed = 0
        # All that the server half remembers. It is saved in every checkpoint.
        self.state: Arrays = {}

    # The client half.

    def train(self, local: Local, proceed: Proceed) -> Trained:
        """Wrap local training: change `local.plan`, call `proceed`, then keep or send things."""
        return proceed()

    def answer(self, question: str, local: Local) -> Arrays:
        """Reply to `Clients.total` with arrays that add up across clients."""
        raise ValueError(f"'{self.name}' asks no question '{question}'")

    # The server half, in the order of a run.

    def advise(self, model: Arrays) -> list[str]:
        """What the user should know before training starts."""
        return []

    def begin(self, model: Arrays) -> Arrays:
        """The model to start from. Not called again on resuming."""
        return model

    def payload(self) -> Arrays:
        """What clients get beside the model, as `local.received`."""
        return {}

    def expects(self, model: Arrays) -> Shapes:
        """What every client must put in `local.sent`."""
        return {}

    def weight(self, update: Update) -> float:
        """With `Slot.WEIGHTS`: a client's weight in the mean of the parameters."""
        return update.samples

    def step(self, delta: Arrays) -> Arrays:
        """With `Slot.STEP`: the move to make, given the clients' combined move."""
        return delta

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        """Work on the new global model, after every round."""
        return model

    def finish(self, model: Arrays, clients: Clients) -> Arrays | None:
        """Work on the model once, after the last round. None if this part has no finish."""
        return None
