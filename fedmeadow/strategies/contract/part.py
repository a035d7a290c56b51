"""A method is a `Part`: it overrides the hooks it needs, on the server and on the client."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, ClassVar, cast

from fedmeadow.common.arrays import Arrays, Layout
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.config.table import Table
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.roles import ClientRole, RoundRole, RunRole, SubModelRole
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Clients

NEEDS_OUR_CLIENTS = (
    "'{}' needs FedMeadow's models and clients: start it on the Grid that "
    "fedmeadow.server.connect returns, from that Grid's initial_arrays()."
)


class Slot(Enum):
    """What only one method can decide. The value completes "both set ..."."""

    HEAD = "the head"
    DEAL = "what each client gets"
    OFFSET = "what the logits are trained on"
    LOSS = "the loss"
    PERSONAL = "the personal model"
    WEIGHTS = "the clients' weights"
    COMBINE = "how updates are combined"
    STEP = "the server's step"


class Part(ClientRole, RoundRole, RunRole, SubModelRole):
    """The hooks are those of its roles. Its own members say what it is, and what it goes with."""

    name: ClassVar[str] = ""  # in `method`, and of its table
    slots: frozenset[Slot] = frozenset()
    # True if it needs `distill.proxy`.
    uses_proxy: ClassVar[bool] = False
    # True if it acts only after training, so that it can follow any Strategy.
    finish_only: ClassVar[bool] = False
    # True if it changes no weight.
    measures_only: ClassVar[bool] = False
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
    def scene(self) -> FederationInfo:
        """The name of `federation` in 0.2."""
        if self._federation is None:
            raise InputError(NEEDS_OUR_CLIENTS.format(self.name))
        return self._federation

    @property
    def federation(self) -> FederationInfo:
        """On the server only. A method of 0.2 may have an attribute of this name, and keeps it."""
        if "federation" in vars(self):
            return cast(FederationInfo, vars(self)["federation"])
        return self.scene

    @federation.setter
    def federation(self, value: Any) -> None:
        vars(self)["federation"] = value

    def layout_of(self, model: Arrays) -> Layout:
        """The role of each of the global model's arrays. On the server only."""
        return self._federation.layout(model) if self._federation else Layout.guess(model)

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

    def objects_to(self, other: "Part") -> str | None:
        """Why it cannot work with `other`, where no slot says so."""
        return None

    def require(self, experiment: Experiment, real: bool) -> None:
        """Raise InputError if it cannot run in this experiment, or on `real` sites."""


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
        """The piece of its sub-model on which a client has a say, given what it sent."""
        return sub_model

    def extract(self, model: Arrays, spec: ModelSpec, clients: Clients) -> Arrays:
        """One of `variants`, cut from the global model and ready to predict."""
        raise NotImplementedError

    def final_variant(self, client: str) -> ModelSpec:
        """The one that a client ends with: the widest of its family that it will run."""
        if self.has_private_models:
            return self.federation.assigned[client]  # its private state fits no other
        family = self.federation.assigned[client].architecture
        kin = (spec for spec in self.variants if spec.architecture == family)
        return next(spec for spec in kin if self.federation.can_run(client, spec))

    @property
    def has_private_models(self) -> bool:
        return any(part.keeps_state and part.personalises for part in self.companions)


def overrides(part: Part, hook: str) -> bool:
    return getattr(type(part), hook) is not getattr(Part, hook)
