"""A method is a `Part`: it overrides the hooks that it needs, on the server and on the client."""

from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from functools import reduce
from operator import iadd
from pathlib import Path
from typing import ClassVar

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout, Shapes
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.config.table import Table
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.views import (
    Clients,
    Cohort,
    Local,
    Proceed,
    Reducer,
    Release,
    Round,
    Update,
)

NEEDS_OUR_CLIENTS = (
    "'{}' has a client half. For your own ClientApp, call fedmeadow.client.attach on it, and give "
    "the Strategy your module's class, as in model=Net. For FedMeadow's, start on the Grid that "
    "fedmeadow.server.connect returns, from that Grid's initial_arrays()."
)


class Slot(Enum):
    """A decision that only one method can make. Two methods that claim the same are refused."""

    # Each value completes the sentence "both set ...".
    HEAD = "the head"
    SUB_MODELS = "what each client gets"
    OFFSET = "what the logits are trained on"
    LOSS = "the loss"
    PERSONAL = "the personal model"
    ENCODING = "how an update travels"
    WEIGHTS = "the clients' weights"
    COMBINE = "how updates are combined"
    STEP = "the server's step"


class Part:
    """One method: its options, its client half and its server half.

    A part that overrides no hook is FedAvg. Arrays are dictionaries of NumPy arrays, named as in a
    `state_dict`. A hook returns new ones, and never edits those that it is given. A client's half
    is made anew for each message.

    Args:
        options: The method's table from the experiment. Without it, the defaults apply.

    Attributes:
        name: Its name in `method`, which is also that of its table.
        Options: That table, declared as a nested class.
        declares: What it supports, must see and sends.
        slots: The decisions that it alone makes.
        keeps_state: Whether its client half uses `local.private`.
        needs_cohort: Whether it needs all of a round's updates at once, which are then on disk.
        state: All that the server half remembers. Every checkpoint holds it.
        seed: What the server half derives its random draws from.
        companions: All parts at work in the run, this one included.
    """

    name: ClassVar[str] = ""
    Options: ClassVar[type[Table]] = Table
    declares: Declaration = Declaration()
    slots: frozenset[Slot] = frozenset()
    keeps_state: bool = False
    needs_cohort: ClassVar[bool] = False

    def __init__(self, options: Table | None = None) -> None:
        self.options = options or self.Options()
        self.seed = 0
        self.state: Arrays = {}
        self.companions: Sequence[Part] = [self]
        self._federation: FederationInfo | None = None

    def meet(self, federation: FederationInfo) -> None:
        """Tell the server half about the clients. The run calls this before `begin`."""
        self._federation = federation

    @property
    def federation(self) -> FederationInfo:
        """What the server half knows of the experiment and its clients."""
        if self._federation is None:
            raise InputError(NEEDS_OUR_CLIENTS.format(self.name))
        return self._federation

    @property
    def personalises(self) -> bool:
        """Whether `personalise` gives each client a model of its own."""
        return Slot.PERSONAL in self.slots

    def layout_of(self, model: Arrays) -> Layout:
        """Return the role of each of the global model's arrays. It works on the server only."""
        return self._federation.layout(model) if self._federation else Layout.guess(model)

    # Before the first round

    def require(self, experiment: Experiment, real: bool) -> None:
        """Refuse an experiment that this method cannot serve, before any work.

        Args:
            experiment: All settings, with their defaults filled in.
            real: Whether the clients are real sites, and not simulated.

        Raises:
            InputError: With the reason, and the key that settles it.
        """

    def objects_to(self, other: "Part") -> str | None:
        """Return why this method cannot work with another, where no slot says so, or None.

        Args:
            other: Another part of the same run.
        """
        return None

    def begin(self, model: Arrays) -> Arrays:
        """Return the model to start from. A resumed run does not call it again.

        Args:
            model: The initial model, as the earlier parts have left it.
        """
        return model

    # A round's requests, on the server

    def expects(self, model: Arrays) -> Shapes:
        """Return the shape of each array that every client must put in `local.sent`.

        Args:
            model: The round's global model.
        """
        return {}

    def make_reducer(self, scratch: Path | None) -> Reducer | None:
        """Return a new reducer for the round, in place of the weighted mean.

        It needs `Slot.WEIGHTS` and `Slot.COMBINE`.

        Args:
            scratch: A folder for the reducer's files, or None for the system's.
        """
        return None

    def payload(self) -> Arrays:
        """Return the arrays that clients get beside the model, as `local.received`."""
        return {}

    # Training, at a client

    def train(self, local: Local, proceed: Proceed) -> Trained:
        """Wrap local training: edit `local.plan`, call `proceed`, and then keep or send things.

        Args:
            local: The client. Fill its `sent`, `reported` or `private`.
            proceed: Runs the later parts' `train`, and the training loop inside them.

        Returns:
            What `proceed` returned.
        """
        return proceed()

    def change_contribution(self, contribution: Contribution, local: Local) -> Contribution:
        """Return what leaves the client, with another delta or statistics, as clipping would.

        Args:
            contribution: The result of training, as the earlier parts have left it.
            local: The client. Its `private` may still be written.
        """
        return contribution

    # What travels

    def keeps_local(self, names: Collection[str]) -> Collection[str]:
        """Return the arrays that each client keeps to itself, and so that travel only once.

        A client's model holds its own values of them in this part's hooks, and in all training.
        There is then no global model to score. It needs `Slot.PERSONAL` and `keeps_state`.

        Args:
            names: Those of all the model's arrays.
        """
        return ()

    def encode(self, delta: Arrays, local: Local) -> Arrays:
        """Return the arrays that a client sends in place of its delta. It needs `Slot.ENCODING`.

        Args:
            delta: How far each trainable array moved, in float64.
            local: The client. Its `private` may still be written.
        """
        return delta

    def decode(self, encoded: Arrays, shapes: Shapes) -> Arrays:
        """Return the delta that a client's `encode` stands for, on the server.

        Args:
            encoded: Finite numbers, whose names, shapes and types are the client's to choose.
            shapes: Those of the arrays to return.

        Raises:
            ValueError: To drop a reply that `encode` cannot have made.
        """
        return encoded

    # The replies, on the server

    def check(self, update: Update) -> None:
        """Check what one client reports.

        Args:
            update: That client's report.

        Raises:
            ValueError: To drop the reply.
        """

    def weight(self, update: Update) -> float:
        """Return a client's weight in the mean. A part with `Slot.WEIGHTS` overrules the others.

        Args:
            update: That client's report.
        """
        return update.samples

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        """Return each update's factor, given all of them, in the order of `round_.updates`.

        It needs `Slot.WEIGHTS` and `needs_cohort`.

        Args:
            cohort: The clients' deltas.
            round_: The round, with the clients' reports.
        """
        weights = np.array([self.weight(update) for update in round_.updates], dtype=np.float64)
        return np.asarray(weights / weights.sum())

    def combine(self, cohort: Cohort, coefficients: Array, round_: Round) -> Arrays:
        """Return the flat delta of each trainable array, in place of the mean.

        It needs `Slot.COMBINE` and `needs_cohort`.

        Args:
            cohort: The clients' deltas.
            coefficients: Each update's factor.
            round_: The round, with the clients' reports.
        """
        return {name: weighted_sum(cohort.deltas(name), coefficients) for name in cohort.names}

    def correct(self, delta: Arrays, round_: Round) -> Arrays:
        """Return the cohort's delta, changed before the server's step.

        Args:
            delta: The combined delta of the trainable arrays.
            round_: The round, with the totals of what this part's clients sent.
        """
        return delta

    def step(self, delta: Arrays) -> Arrays:
        """Return what to add to the trainable arrays. It needs `Slot.STEP`.

        Args:
            delta: The cohort's delta, after every part's `correct`.
        """
        return delta

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        """Return the global model that the round ends with.

        Args:
            model: The whole model after the server's step.
            round_: The round, with the totals of what this part's clients sent.
        """
        return model

    # After the last round

    def finish(self, model: Arrays, clients: Clients) -> Arrays | None:
        """Return the model to release, or None if this method has no finish.

        It runs on the server, once for each released model.

        Args:
            model: The model after the last round and the earlier finishes.
            clients: The federation. Its `total` sums the clients' `answer`.
        """
        return None

    def answer(self, question: str, local: Local) -> Arrays:
        """Return this client's reply to `Clients.total`: arrays that add up across clients.

        Args:
            question: The name under which the server half asks.
            local: The client, with the model in question and the given arrays as `received`.
        """
        raise ValueError(f"{type(self).__name__} asks no question '{question}'")

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        """Check an answer on the server.

        Args:
            question: The name under which it was asked.
            model: The model that it is about.
            answer: One client's, or the total of a secure sum.
            announced: A row for each client in the answer: its training examples of each class.

        Raises:
            ValueError: To drop an answer that cannot be true.
        """

    def personalise(self, local: Local, release: Release) -> None:
        """Turn `local.model`, the released model, into the client's own. It needs `Slot.PERSONAL`.

        Args:
            local: The client.
            release: The global model, as released and as trained.
        """


def overrides(part: Part, hook: str) -> bool:
    """Return whether the part's class defines this hook of `Part` anew."""
    return getattr(type(part), hook) is not getattr(Part, hook)


def weighted_sum(terms: Iterable[Array], weights: Array) -> Array:
    """Return the sum of the terms times their weights, holding one term at a time."""
    total: Array = reduce(iadd, (w * term for w, term in zip(weights, terms, strict=True)))
    return total
