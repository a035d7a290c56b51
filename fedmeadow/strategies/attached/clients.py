"""The nodes of a plain Grid whose ClientApp has had `attach`, as the methods see them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from flwr.app import Message
from flwr.serverapp import Grid

from fedmeadow.common.arrays import Array, Arrays, Layout
from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.config.settings import Experiment, Faults, Partition
from fedmeadow.common.modalities.spec import InputSpec
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.privacy.census import Census, census_type
from fedmeadow.common.protocol.attached import ON_THE_WIRE
from fedmeadow.common.protocol.handshake import ClassCounts
from fedmeadow.common.tasks.decision import LIKELIEST
from fedmeadow.strategies.channel.clients import Directory, Names
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part


def own_spec(classes: int, architecture: str = "the model", width: float = 1.0) -> ModelSpec:
    """Return a spec for a user's module. Its inputs are unknown, so nothing is built from it."""
    return ModelSpec.model_construct(
        architecture=architecture,
        inputs=cast(InputSpec, None),
        classes=tuple(f"class {number}" for number in range(classes)),
        width=width,
    )


@dataclass(frozen=True)
class AttachedFederation(FederationInfo):
    """Real sites with their own model, of which the server knows the arrays and the head.

    Attributes:
        roles: Those of the module's arrays, under its own names.
    """

    roles: Layout = field(default_factory=Layout)
    counts_scores = False
    can_transform = False
    decision = LIKELIEST

    @classmethod
    def of(
        cls, nodes: Names, classes: int, roles: Layout, counts: Array | None = None
    ) -> "AttachedFederation":
        """Return that of these nodes, which together hold `counts` examples of each class."""
        # Flower's Strategies go on without a node, and so do the finishes.
        experiment = Experiment(
            partition=Partition().changed(clients=len(nodes)), faults=Faults(allow_missing=True)
        )
        spec = own_spec(classes)
        pooled = None
        if counts is not None:
            held = {cell: round(count) for cell, count in enumerate(counts.tolist()) if count}
            pooled = ClassCounts(train=held, validation={}, test={})
        limits = dict.fromkeys(nodes.values(), 1.0)
        return cls(experiment, spec, limits, real=True, pooled=pooled, roles=roles)

    @cached_property
    def census(self) -> Census:
        """The nodes' counts together. No node tells its own."""
        kind = census_type(Privacy(secure=True))
        return kind(self.task.cells, self.limits, pooled=self.pooled)

    def layout(self, model: Arrays) -> Layout:
        """Return the module's own roles, and a guess for an array that it names otherwise."""
        guessed = Layout.guess(model)
        return Layout({name: self.roles.get(name, role) for name, role in guessed.items()})

    def gives_finite_outputs(self, model: Arrays, variant: ModelSpec | None) -> bool:
        """Say yes, since the server has no inputs to try. A node refuses features that are not."""
        return True


class AttachedClients(Directory):
    """It stands in for the Grid in our own exchanges, and gives their messages their types."""

    def __init__(self, grid: Grid, nodes: Names, federation: FederationInfo) -> None:
        self._grid = grid
        self._nodes = dict(nodes)
        self._federation = federation

    def client_names(self) -> dict[int, str]:
        """Return the nodes that have been met."""
        return self._nodes

    def federation(self) -> FederationInfo:
        """Return what is known of them."""
        return self._federation

    def introduce(self, parts: Sequence[Part]) -> None:
        """Tell the methods about the nodes."""
        for part in parts:
            part.meet(self._federation)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send messages to the handlers that `attach` has added."""
        return self._grid.push_messages([_addressed(message) for message in messages])

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies that have come."""
        return self._grid.pull_messages(message_ids)


def _addressed(message: Message) -> Message:
    kind = ON_THE_WIRE[message.metadata.message_type]
    return Message(message.content, message.metadata.dst_node_id, kind)
