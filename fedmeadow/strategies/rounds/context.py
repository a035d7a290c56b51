"""What stays the same through all rounds of a run, and the state that each round hands on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from flwr.app import MessageType
from flwr.serverapp import Grid

from fedmeadow.common.arrays import Array, Arrays, nest, unnest
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.codec import USUAL_KEYS, RecordKeys, RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.meter import Meter
from fedmeadow.common.seeds import derive_seed
from fedmeadow.strategies.channel.base import Channel
from fedmeadow.strategies.channel.clients import Directory, Names, directory_of
from fedmeadow.strategies.contract.composition import check_composition
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import policy_of
from fedmeadow.strategies.privacy.secure_sum import Channels
from fedmeadow.strategies.privacy.server_budget import NO_BUDGET, ServerBudget
from fedmeadow.strategies.rounds.sampling import Sampling


def compose(parts: Sequence[Part], seed: int) -> list[Part]:
    """Check that the parts go together, seed them, and make them each other's companions."""
    composed = list(parts)
    check_composition(composed)
    for part in composed:
        part.seed = derive_seed(seed, part.name)
        part.companions = composed
    return composed


@dataclass(frozen=True)
class RoundContext:
    """The methods, the clients and the rules of a run. Making one introduces them to each other.

    Attributes:
        timeout: How long the replies of one exchange are waited for, in seconds.
        quorum: The share of those asked that must reply. At least one must.
        scratch: Where updates spill. None is the system's temporary folder.
        omit_frozen: Whether replies may lack the frozen arrays.
        sum_on_node: Whether a node may add up its clients' deltas.
        released_round: That of an earlier release, whose private state the clients must keep.
        train_config: What a user's ServerApp adds to the config of each training message.
        evaluate_config: The same for each evaluation.
        keys: The names that a user's ClientApp has in both kinds of message.
    """

    parts: Sequence[Part]
    grid: Grid
    sampling: Sampling = field(default_factory=Sampling)
    timeout: float | None = None
    quorum: float = 0.0
    scratch: Path | None = None
    omit_frozen: bool = False
    sum_on_node: bool = False
    budget: ServerBudget = NO_BUDGET
    released_round: int = 0
    train_config: Mapping[str, Any] = field(default_factory=dict)
    evaluate_config: Mapping[str, Any] = field(default_factory=dict)
    keys: RecordKeys = USUAL_KEYS

    def __post_init__(self) -> None:
        if not self.parts:
            return
        self.directory.introduce(self.parts)
        if self.federation.experiment.rounds:
            self.channels.run.check_cohort(self.sampling.cohort_size(len(self.federation.limits)))

    @cached_property
    def directory(self) -> Directory:
        """Who is on the Grid."""
        return directory_of(self.grid, self.sampling.nodes_to_await)

    @cached_property
    def federation(self) -> FederationInfo:
        """What is known of the clients."""
        return self.directory.federation()

    @property
    def meter(self) -> Meter:
        """What counts the run's cost."""
        return self.directory.meter

    @cached_property
    def channels(self) -> Channels:
        """The ways to the clients."""
        plain = Channel(self.grid, self._encoder, self.timeout)
        return Channels.of(plain, self.federation, self.quorum)

    @property
    def variants(self) -> Sequence[ModelSpec | None]:
        """The models to release. None stands for the whole global model."""
        policy = policy_of(self.parts)
        return policy.variants if policy else [None]

    @cached_property
    def frozen(self) -> FrozenArrays:
        """The arrays that travel once. A sub-model is cut anew for each round, so it has none."""
        return FrozenArrays() if policy_of(self.parts) else self.directory.frozen()

    def clients(self) -> Names:
        """Return the clients that can be asked."""
        names = self.directory.client_names()
        if len(names) < self.sampling.fewest_clients:
            raise InputError(
                f"min_train_nodes or min_evaluate_nodes asks for {self.sampling.fewest_clients} "
                f"clients, and the experiment has {len(names)}."
            )
        return names

    def _encoder(self) -> RequestEncoder:
        configs = {MessageType.TRAIN: self.train_config, MessageType.EVALUATE: self.evaluate_config}
        return RequestEncoder(self.frozen, configs, self.keys)


@dataclass(frozen=True)
class ServerState:
    """All that the server carries from one round to the next.

    Attributes:
        round: The last one that was completed.
        model: The global model. Its arrays are read-only.
        methods: Every part's `state`, as METHOD/NAME.
        accepted: Each client's last round whose reply was used, which names the version of its
            private state.
    """

    round: int
    model: Arrays
    methods: Arrays = field(default_factory=dict)
    accepted: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A hook that edited an array in place would change an earlier state too.
        model = {name: _read_only(array) for name, array in self.model.items()}
        object.__setattr__(self, "model", model)

    @classmethod
    def of(
        cls, number: int, model: Arrays, parts: Sequence[Part], accepted: Mapping[str, int]
    ) -> Self:
        """Return the state after a round, with what the parts hold at this moment."""
        methods: Arrays = {}
        for part in parts:
            methods |= nest(f"{part.name}/", part.state)
        return cls(number, model, methods, accepted)

    def lend_to(self, parts: Sequence[Part]) -> None:
        """Give each part a copy of its dictionary, since hooks find their state in `self.state`."""
        for part in parts:
            part.state = unnest(f"{part.name}/", self.methods)


def _read_only(array: Array) -> Array:
    array = np.asarray(array)
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array
