"""Handing the released models to the clients."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import RecordDict

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.codec import decode_release_reply
from fedmeadow.common.protocol.messages import ReleaseRequest
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.contract.composition import policy_of
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.evaluation import Evaluation, check_scores
from fedmeadow.strategies.rounds.exchange import Attendance
from fedmeadow.strategies.rounds.queries import Queries


@dataclass(frozen=True)
class ReleasedModel:
    variant: ModelSpec | None
    model: Arrays
    trained: Arrays  # before the finishes
    stages: dict[str, Evaluation] = field(default_factory=dict)  # as trained, and by finish

    @property
    def replaced(self) -> Arrays:
        """The trained arrays that the finishes replaced or removed."""
        return {k: array for k, array in self.trained.items() if self.model.get(k) is not array}

    @property
    def evaluation(self) -> Evaluation:
        return next(reversed(self.stages.values()))


@dataclass(frozen=True)
class Delivery:
    reported: dict[str, dict[str, float]] = field(default_factory=dict)  # each client's scores
    missed: dict[str, str] = field(default_factory=dict)  # those that got no models, and why


def describe_undelivered(missed: Mapping[str, str]) -> str:
    return (
        f"The release did not reach {list_failures(missed)}. The scores by client leave that "
        "out. Resume the run to deliver the models."
    )


def deliver(
    queries: Queries, models: Sequence[ReleasedModel], only: Container[str] | None = None
) -> Delivery:
    """Each client makes its personal model, and says how that and the global one serve it."""
    parts, reported, everyone = queries.context.parts, {}, Attendance()

    def use(client: str, content: RecordDict) -> None:
        check_scores(scores := decode_release_reply(content).metrics)
        reported[client] = scores

    policy = policy_of(parts)
    clients = [name for name in queries.names.values() if only is None or name in only]
    variants = {name: policy and policy.final_variant(name) for name in clients}
    for one in (one for one in models if one.variant in variants.values()):
        request = ReleaseRequest(
            model=one.model,
            round=max(queries.versions.values(), default=0),
            parts=parts_to_json(parts),
            added=[name for name in one.model if name not in one.trained],
            replaced=one.replaced,
            pooled={"counts": queries.class_counts},
        )
        takers = {name for name in clients if variants[name] == one.variant}
        attendance = queries.about(one.variant, takers).ask(request, use)
        everyone.asked |= attendance.asked
        everyone.used += attendance.used
        everyone.failures |= attendance.failures
    if only is None:
        everyone.require("the release", queries.context.quorum)
    return Delivery(reported, dict(sorted(everyone.failures.items())))
