"""A method is a `Part`: it overrides the hooks it needs, on the server and on the client."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import reduce
from operator import iadd
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.config import Table
from fedmeadow.common.errors import InputError
from fedmeadow.common.examples import Examples
from fedmeadow.common.models.classifier import HEAD, Classifier
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.training import Plan, Trained
from fedmeadow.strategies.scene import Scene
from fedmeadow.strategies.shares import Share

NEEDS_OUR_CLIENTS = (
    "'{}' needs FedMeadow's models and clients: start it on the Grid that "
    "fedmeadow.server.connect returns, from that Grid's initial_arrays()."
)


class Slot(Enum):
    """What only one method can decide. The value completes "both set ..."."""

    HEAD = "the head"
    DEAL = "what each client gets"
    OFFSET = "what the logits are trained on"
    PERSONAL = "the personal model"
    WEIGHTS = "the clients' weights"
    COMBINE = "how updates are combined"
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
    reported: dict[str, float] = field(default_factory=dict)  # the server's `Update.metrics`

    def class_counts(self) -> Tensor:
        return count_classes(self.examples.labels, self.classes)


def count_classes(labels: Tensor, classes: int) -> Tensor:
    """As `bincount`, which would wait for the device."""
    counts = torch.zeros(classes, device=labels.device)
    return counts.index_add_(0, labels, counts.new_ones(len(labels)))


@dataclass(frozen=True)
class Release:
    """What a client has to make its personal model from."""

    model: Arrays  # the released global model
    trained: Arrays  # the model before any finish
    pooled_counts: Array  # all clients' training examples of each class
    has_global_head: bool
    balanced: bool  # whether the released logits favour no class for being frequent


@dataclass(frozen=True)
class Update:
    """What a client said of its training."""

    name: str
    samples: int
    metrics: dict[str, float]

    def number(self, key: str, least: float = 0.0) -> float:
        """A reported number. Raising ValueError for a bad one, in `check`, drops the reply."""
        if key not in self.metrics:
            raise ValueError(f"it reports no '{key}'")
        if not least <= self.metrics[key] < 1e30:
            raise ValueError(f"it reports {key} = {self.metrics[key]}")
        return self.metrics[key]


class Cohort(Protocol):
    """A round's updates, to be read one tensor at a time."""

    @property
    def names(self) -> list[str]:
        """The parameters."""

    def deltas(self, name: str) -> Iterator[Array]:
        """Each client's move of one parameter, flat and in float64, in `Round.updates` order."""

    def returned(self, client: str) -> Arrays:
        """The global model's floating-point arrays as one client left them."""


@dataclass(frozen=True)
class Round:
    number: int
    population: int  # all clients, whether or not they took part
    updates: list[Update]  # in name order
    totals: Arrays  # the sum of what this part's client halves sent
    log: dict[str, Any] = field(default_factory=dict)  # goes into the round's line of metrics
    shares: Mapping[str, Share] = field(default_factory=dict)  # by client, if there is a `Dealer`
    # With `reads_models`: the replies, and what each client's half of this part sent.
    cohort: Cohort | None = None
    sent: Mapping[str, Arrays] = field(default_factory=dict)


class Clients(Protocol):
    """The federation, as a finish sees it."""

    def total(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays, secure: bool = False
    ) -> Arrays:
        """The sum of every client's `answer`. If `secure`, the server sees no single one."""

    def class_counts(self) -> Array:
        """All clients' training examples of each class."""

    def note(self, text: str) -> None:
        """Tell the user, now and in the summary."""


Proceed = Callable[[], Trained]


class Part:
    name: ClassVar[str]
    slots: frozenset[Slot] = frozenset()
    # True if it needs all of a round's updates at once. They are then spilled to disk.
    needs_cohort: ClassVar[bool] = False
    # True if it reads each client's model in `refine`. They are spilled likewise.
    reads_models: ClassVar[bool] = False
    # True if it needs `distill.proxy`.
    uses_proxy: ClassVar[bool] = False
    # True if it acts only after training, so that it can follow any Strategy.
    finish_only: ClassVar[bool] = False
    # True if its client half uses `local.private`.
    keeps_state: ClassVar[bool] = False
    # True if the cohort is one client that trains on everyone's data. Simulation only.
    pools_data: ClassVar[bool] = False
    # True if its finish fits a new global head, whatever the head was before.
    fits_head: ClassVar[bool] = False
    # The options that only its finish and its personal models read. Runs may share the rest.
    finish_options: ClassVar[frozenset[str]] = frozenset()
    # The method's table in the experiment file, declared as a nested class.
    Options: ClassVar[type[Table]] = Table

    def __init__(self, options: Table | None = None) -> None:
        self.options = options or self.Options()
        self.seed = 0
        # All that the server half remembers. It is saved in every checkpoint.
        self.state: Arrays = {}
        self.companions: Sequence[Part] = [self]  # all parts at work
        self._scene: Scene | None = None

    def meet(self, scene: Scene) -> None:
        self._scene = scene

    @property
    def scene(self) -> Scene:
        """On the server only."""
        if self._scene is None:
            raise InputError(NEEDS_OUR_CLIENTS.format(self.name))
        return self._scene

    @property
    def needs_whole_model(self) -> bool:
        """Whether it cannot work with clients that train pieces of the model."""
        return self.keeps_state or self.pools_data

    @property
    def balances(self) -> bool:
        """Whether the head it releases favours no class for being frequent."""
        return False

    @property
    def personalises(self) -> bool:
        return Slot.PERSONAL in self.slots

    def withholds(self, name: str) -> bool:
        """Whether clients keep this array of the model out of their replies."""
        return False

    def objects_to(self, other: "Part") -> str | None:
        """Why it cannot work with `other`, where no slot says so."""
        return None

    # The client half.

    def train(self, local: Local, proceed: Proceed) -> Trained:
        """Wrap local training: change `local.plan`, call `proceed`, then keep or send things."""
        return proceed()

    def answer(self, question: str, local: Local) -> Arrays:
        """Reply to `Clients.total` with arrays that add up across clients."""
        raise ValueError(f"'{self.name}' asks no question '{question}'")

    def personalise(self, local: Local, release: Release) -> None:
        """Turn `local.model`, the released model, into this client's own."""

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

    def check(self, update: Update) -> None:
        """Raise ValueError to drop a reply."""

    def weight(self, update: Update) -> float:
        """A client's weight in the mean. It counts with `Slot.WEIGHTS`, else with `Slot.DEAL`."""
        return update.samples

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        """With `Slot.WEIGHTS` and `needs_cohort`: each update's factor, given all of them."""
        weights = np.array([self.weight(update) for update in round_.updates], dtype=np.float64)
        shares: Array = weights / weights.sum()
        return shares

    def combine(self, cohort: Cohort, coefficients: Array, round_: Round) -> Arrays:
        """With `Slot.COMBINE` and `needs_cohort`: the flat move of each parameter."""
        return {name: weighted_sum(cohort.deltas(name), coefficients) for name in cohort.names}

    def correct(self, delta: Arrays, round_: Round) -> Arrays:
        """Change the clients' combined move, before the server's step."""
        return delta

    def step(self, delta: Arrays) -> Arrays:
        """With `Slot.STEP`: the move to make, given the clients' combined move."""
        return delta

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        """Work on the new global model, after every round."""
        return model

    def finish(self, model: Arrays, clients: Clients) -> Arrays | None:
        """Work on the model once, after the last round. None if this part has no finish."""
        return None

    def alternatives(self, model: Arrays) -> dict[str, Arrays]:
        """Other predictors made from the global model, to be scored but not released."""
        return {}


class Dealer(Part):
    """A part that decides what each client gets, and so which models a run releases."""

    slots = frozenset({Slot.DEAL})

    @property
    def variants(self) -> list[ModelSpec]:
        """The models to release, each family's widest first. The first of all is the run's."""
        raise NotImplementedError

    def share(self, spec: ModelSpec, number: int) -> Share:
        """What the clients that train `spec` get in a round."""
        raise NotImplementedError

    def held(self, share: Share, sent: Arrays) -> Share:
        """The piece of its share on which a client has a say, given what it sent."""
        return share

    def serve(self, model: Arrays, spec: ModelSpec, clients: Clients) -> Arrays:
        """One of `variants`, ready to predict."""
        raise NotImplementedError

    def handed(self, client: str) -> ModelSpec:
        """The one that a client ends with: the widest of its family that it will run."""
        family = self.scene.dealt[client].architecture
        kin = (spec for spec in self.variants if spec.architecture == family)
        return next(spec for spec in kin if self.scene.can_run(client, spec))


def dealer_of(parts: Sequence[Part]) -> Dealer | None:
    return next((part for part in parts if isinstance(part, Dealer)), None)


def weighted_sum(terms: Iterable[Array], weights: Array) -> Array:
    total: Array = reduce(iadd, (w * term for w, term in zip(weights, terms, strict=True)))
    return total


def has_global_head(parts: Sequence[Part], finished: bool) -> bool:
    """Whether a global model exists: as trained, or after the finishes."""
    private = any(part.withholds(f"{HEAD}weight") for part in parts)
    return not private or (finished and any(part.fits_head for part in parts))


def shared_arrays(parts: Sequence[Part], model: Arrays) -> Arrays:
    """The arrays that a client sends back."""
    return {k: array for k, array in model.items() if not any(p.withholds(k) for p in parts)}
