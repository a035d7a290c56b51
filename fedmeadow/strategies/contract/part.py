"""A method is a `Part`: it overrides the hooks it needs, on the server and on the client."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import reduce
from operator import iadd
from typing import Any, ClassVar, TypeVar

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.config.settings import Experiment, Table
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import BACKBONE, HEAD
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.training.loop import Trained
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.sub_model import Indices, SubModel
from fedmeadow.strategies.contract.views import (
    Clients,
    Cohort,
    Local,
    Outcome,
    Proceed,
    Release,
    Round,
    Update,
)

T = TypeVar("T")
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


class Part:
    name: ClassVar[str] = ""  # in `method`, and of its table
    slots: frozenset[Slot] = frozenset()
    # True if it needs all of a round's updates at once. They are then spilled to disk.
    needs_cohort: ClassVar[bool] = False
    # True if it reads each client's model in `refine`. They are spilled likewise.
    reads_models: ClassVar[bool] = False
    # True if it needs `distill.proxy`.
    uses_proxy: ClassVar[bool] = False
    # True if it acts only after training, so that it can follow any Strategy.
    finish_only: ClassVar[bool] = False
    # True if it changes no weight.
    measures_only: ClassVar[bool] = False
    # True if its client half uses `local.private`.
    keeps_state: bool = False
    # True if its client half runs the model that it receives in evaluation mode.
    predicts_locally: ClassVar[bool] = False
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
        self._federation: FederationInfo | None = None

    def meet(self, scene: FederationInfo) -> None:
        self._federation = scene

    @property
    def federation(self) -> FederationInfo:
        """On the server only."""
        if self._federation is None:
            raise InputError(NEEDS_OUR_CLIENTS.format(self.name))
        return self._federation

    scene = federation  # its name in 0.2

    @property
    def freezes_head(self) -> bool:
        """Whether the global head must stay as it began."""
        return False

    @property
    def balances(self) -> bool:
        """Whether the head it releases favours no class for being frequent."""
        return False

    @property
    def personalises(self) -> bool:
        return Slot.PERSONAL in self.slots

    @property
    def least_reported(self) -> int:
        """The fewest examples of a class that a client must hold for `answer` to cover it."""
        return 1

    def withholds(self, name: str) -> bool:
        """Whether clients keep this array of the model out of their replies."""
        return False

    def objects_to(self, other: "Part") -> str | None:
        """Why it cannot work with `other`, where no slot says so."""
        return None

    def require(self, experiment: Experiment, real: bool) -> None:
        """Raise InputError if it cannot run in this experiment, or on `real` sites."""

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

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        """Raise ValueError for an `answer` that cannot be. In a secure sum it is the total.

        `announced` has a row for each client in it: its training examples of each class.
        """

    def weight(self, update: Update) -> float:
        """A client's weight in the mean. A part with `Slot.WEIGHTS` overrules the others."""
        return update.samples

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        """With `Slot.WEIGHTS` and `needs_cohort`: each update's factor, given all of them."""
        weights = np.array([self.weight(update) for update in round_.updates], dtype=np.float64)
        sub_models: Array = weights / weights.sum()
        return sub_models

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

    def measure(self, outcome: Outcome, clients: Clients) -> dict[str, Any]:
        """Findings for summary.json, as plain JSON."""
        return {}

    # Beside a `SubModelPolicy`, for parts that hold arrays in the model's shapes.

    def window(self, indices: Indices) -> Indices:
        """A share's indices, if this part replaces the linear head."""
        return indices

    def narrow(self, payload: Arrays, share: SubModel) -> Arrays:
        """The payload for a client that trains only `share`."""
        return payload

    def widen(self, sent: Arrays, share: SubModel, model: Arrays) -> Arrays:
        """What such a client sent, in the shapes that `expects` names."""
        return sent


class SubModelPolicy(Part):
    """A part that decides what each client gets, and so which models a run releases."""

    slots = frozenset({Slot.DEAL})

    @property
    def variants(self) -> list[ModelSpec]:
        """The models to release, each family's widest first. The first of all is the run's."""
        raise NotImplementedError

    def sub_model(self, spec: ModelSpec, number: int) -> SubModel:
        """What the clients that train `spec` get in a round."""
        raise NotImplementedError

    def held(self, sub_model: SubModel, sent: Arrays) -> SubModel:
        """The piece of its share on which a client has a say, given what it sent."""
        return sub_model

    def serve(self, model: Arrays, spec: ModelSpec, clients: Clients) -> Arrays:
        """One of `variants`, ready to predict."""
        raise NotImplementedError

    def handed(self, client: str) -> ModelSpec:
        """The one that a client ends with: the widest of its family that it will run."""
        if has_private_models(self.companions):
            return self.federation.assigned[client]  # its private state fits no other
        family = self.federation.assigned[client].architecture
        kin = (spec for spec in self.variants if spec.architecture == family)
        return next(spec for spec in kin if self.federation.can_run(client, spec))


def policy_of(parts: Sequence[Part]) -> SubModelPolicy | None:
    return next((part for part in parts if isinstance(part, SubModelPolicy)), None)


def in_order(parts: Sequence[Part]) -> list[Part]:
    """The dealer prepares the model, the others change it, and then it is measured."""
    return sorted(
        parts, key=lambda part: (part.measures_only, not isinstance(part, SubModelPolicy))
    )


def overrides(part: Part, hook: str) -> bool:
    return getattr(type(part), hook) is not getattr(Part, hook)


def has_private_models(parts: Sequence[Part]) -> bool:
    return any(part.keeps_state and part.personalises for part in parts)


def trains_alone(part: Part) -> bool:
    return part.withholds(BACKBONE)


def weighted_sum(terms: Iterable[Array], weights: Array) -> Array:
    total: Array = reduce(iadd, (w * term for w, term in zip(weights, terms, strict=True)))
    return total


def has_global_head(parts: Sequence[Part], finished: bool) -> bool:
    """Whether a global model exists: as trained, or after the finishes."""
    private = any(part.withholds(f"{HEAD}weight") for part in parts)
    return not private or (finished and any(part.fits_head for part in parts))


def shared_arrays(parts: Sequence[Part], model: Mapping[str, T]) -> dict[str, T]:
    """The arrays that a client sends back."""
    return {k: array for k, array in model.items() if not any(p.withholds(k) for p in parts)}
