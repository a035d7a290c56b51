"""What stays the same through all rounds of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from flwr.app import MessageType
from flwr.serverapp import Grid

from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.privacy.secure_terms import check_cohort
from fedmeadow.common.protocol.codec import RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.seeds import derive_seed
from fedmeadow.strategies.contract.composition import check_composition, check_needs
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import policy_of
from fedmeadow.strategies.rounds.exchange import NamedGrid, client_names, federation_info
from fedmeadow.strategies.rounds.sampling import Names, Sampling
from fedmeadow.strategies.rounds.spending import Spending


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
    """Making one tells the parts about the clients, if these are FedMeadow's own."""

    parts: Sequence[Part]
    grid: Grid
    sampling: Sampling = field(default_factory=Sampling)
    timeout: float | None = None  # of one exchange
    quorum: float = 0.0  # the share of those asked that must reply; at least one must
    scratch: Path | None = None  # where updates spill; None is the system's temporary folder
    omit_frozen: bool = False  # whether replies may lack the frozen arrays
    sum_on_node: bool = False  # whether a node may add up its clients' deltas
    spending: Spending | None = None  # with `privacy.epsilon`
    released_round: int = 0  # of an earlier release, whose private state the clients must keep
    # What a user's ServerApp adds to each message's config.
    train_config: Mapping[str, Any] = field(default_factory=dict)
    evaluate_config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.parts and (federation := self.federation):
            check_needs(self.parts, federation.experiment, federation.real)
            if not policy_of(self.parts):
                federation.require_whole_models()
            if self.privacy.secure and federation.experiment.rounds:
                cohort, _ = self.sampling.cohort(1, self.clients(), ())
                check_cohort("A round under privacy.secure", len(cohort), self.privacy.threshold)
            for part in self.parts:
                part.meet(federation)

    @cached_property
    def federation(self) -> FederationInfo | None:
        """None if the clients are other people's."""
        return federation_info(self.grid)

    @property
    def privacy(self) -> Privacy:
        return self.federation.experiment.privacy if self.federation else Privacy()

    @property
    def variants(self) -> Sequence[ModelSpec | None]:
        """The models to release. None stands for the whole global model."""
        policy = policy_of(self.parts)
        return policy.variants if policy else [None]

    @cached_property
    def frozen(self) -> FrozenArrays:
        """A sub-model is cut anew for each round, so it travels whole."""
        if not isinstance(self.grid, NamedGrid) or policy_of(self.parts):
            return FrozenArrays()
        return self.grid.frozen()

    def clients(self) -> Names:
        return client_names(self.grid, self.sampling.min_available_nodes)

    def encoder(self) -> RequestEncoder:
        configs = {MessageType.TRAIN: self.train_config, MessageType.EVALUATE: self.evaluate_config}
        return RequestEncoder(self.frozen, configs)
