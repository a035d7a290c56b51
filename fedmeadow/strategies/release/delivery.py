"""Handing the released models to the clients."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flwr.app import RecordDict

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.pretrained import initial_model
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.codec import decode_release_reply
from fedmeadow.common.protocol.contribution import TOGETHER
from fedmeadow.common.protocol.messages import ReleaseReply, ReleaseRequest
from fedmeadow.common.protocol.meter import NO_SHORTCUT, RELEASE, Shortcut
from fedmeadow.common.protocol.wire import SPLITS
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.decision import LIKELIEST, Decision
from fedmeadow.common.tasks.site_scores import (
    personal_statistics,
    read_site_scores,
    site_score_bytes,
    write_site_scores,
)
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.channel.base import Exchange
from fedmeadow.strategies.channel.participation import Participation
from fedmeadow.strategies.contract.roles import policy_of
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.evaluation import Evaluation
from fedmeadow.strategies.rounds.queries import Queries
from fedmeadow.strategies.rounds.reported import DenseMeans, check_scores, score_bytes

_TITLE = "the release"


@dataclass(frozen=True)
class ReleasedModel:
    """One finished model.

    Attributes:
        variant: Its architecture and width, or None for the whole global model.
        trained: The model before the finishes.
        stages: Its scores as trained, and after each finish.
        temperature: That of its calibration, if it had one.
    """

    variant: ModelSpec | None
    model: Arrays
    trained: Arrays
    stages: dict[str, Evaluation] = field(default_factory=dict)
    decision: Decision = LIKELIEST
    temperature: float | None = None

    @property
    def replaced(self) -> Arrays:
        """The trained arrays that the finishes replaced or removed."""
        trained = self.trained.items()
        return {name: array for name, array in trained if self.model.get(name) is not array}

    @property
    def evaluation(self) -> Evaluation:
        """The scores of its last stage."""
        return next(reversed(self.stages.values()))


@dataclass(frozen=True)
class Delivery:
    """What the clients said of the release. Those of a secure sum said it `TOGETHER`.

    Attributes:
        reported: Each client's numbers.
        missed: The clients that got no models, and why.
        assessed: Each client's scores, as `read_site_scores` gives them.
    """

    reported: dict[str, dict[str, float]] = field(default_factory=dict)
    missed: dict[str, str] = field(default_factory=dict)
    assessed: dict[str, dict[str, Any]] = field(default_factory=dict)


def describe_undelivered(missed: Mapping[str, str]) -> str:
    """Return the caveat on the clients that the release did not reach."""
    return (
        f"The release did not reach {list_failures(missed)}. The scores by client leave that "
        "out. Resume the run to deliver the models."
    )


def release_request(queries: Queries, released: ReleasedModel) -> ReleaseRequest:
    """Return the request with all that a client needs to make its personal model."""
    return ReleaseRequest(
        model=released.model,
        round=max(queries.versions.values(), default=0),
        parts=parts_to_json(queries.context.parts),
        added=[name for name in released.model if name not in released.trained],
        replaced=released.replaced,
        pooled={"counts": queries.training_counts("personalise")},
    )


def deliver(
    queries: Queries, models: Sequence[ReleasedModel], late: Container[str] | None = None
) -> Delivery:
    """Give each client its model, from which it makes its personal one, and return their scores.

    With `late`, only those clients are served. They have no secure sum to join, and no quorum.
    """
    context = queries.context
    channel = context.channels.release if late is None else context.channels.plain
    policy = policy_of(context.parts)
    clients = [name for name in queries.clients.values() if late is None or name in late]
    variants = {name: policy and policy.final_variant(name) for name in clients}
    everyone = Participation()
    delivery = Delivery()
    for released in models:
        takers = {name for name in clients if variants[name] == released.variant}
        if not takers:
            continue
        handover = Handover(queries, takers, released, models[0].decision, delivery)
        with context.meter.during(RELEASE), context.meter.taking(handover.shortcut()):
            participation = channel.carry(handover)
        everyone.asked |= participation.asked
        everyone.used += participation.used
        everyone.failures |= participation.failures
    if late is None:
        everyone.require(_TITLE, context.quorum)
    return replace(delivery, missed=dict(sorted(everyone.failures.items())))


def rehearse(queries: Queries, models: Sequence[ReleasedModel]) -> Delivery:
    """Have the clients make and score their personal models, without any finish, and store none."""
    context = queries.context
    policy = policy_of(context.parts)
    training = parts_to_json([part for part in context.parts if not part.declares.finish_only])
    variants = {name: policy and policy.final_variant(name) for name in queries.clients.values()}
    delivery = Delivery()
    for released in models:
        takers = {name for name, variant in variants.items() if variant == released.variant}
        if not takers:
            continue
        handover = Handover(queries, takers, released, released.decision, delivery, training)
        delivery.missed.update(context.channels.plain.carry(handover).failures)
    return delivery


class Handover(Exchange[Participation]):
    """The release of one model to its `takers`, whose scores are read under `decision`.

    What they say is added to `delivery`. With `rehearsed`, which names methods as a request does,
    only those are at work, and the clients store nothing.
    """

    title = _TITLE

    def __init__(
        self,
        queries: Queries,
        takers: set[str],
        released: ReleasedModel,
        decision: Decision,
        delivery: Delivery,
        rehearsed: str = "",
    ) -> None:
        self._federation = queries.context.federation
        served = queries.about(released.variant, takers)
        self._decision = decision
        self.clients = served.clients
        self._reported = delivery.reported
        self._assessed = delivery.assessed
        request = release_request(queries, released)
        request = replace(
            request,
            pooled=request.pooled | {"tested": self._federation.census.total("test")},
            decision=released.decision.model_dump_json(),
            parts=rehearsed or request.parts,
            stores=not rehearsed,
            start={} if rehearsed else self._start(released.variant),
            reply_bytes=self._reply_bytes(),
        )
        self.requests = served.addressed(request)

    def add_reply(self, client: str, content: RecordDict) -> None:
        reply = decode_release_reply(content)
        task = self._federation.task
        check_scores(task, reply.metrics)
        known = self._federation.census.counts.get(client)
        if known or reply.scores:  # a client that keeps its counts to itself keeps its scores too
            announced = dict(known) if known else None
            self._assessed[client] = read_site_scores(task, reply.scores, self._decision, announced)
        self._reported[client] = reply.metrics

    @staticmethod
    def to_dense(reply: ReleaseReply, task: Task) -> Arrays:
        """Return the personal model's scores as they go into a secure sum."""
        statistics = personal_statistics(task, reply.scores)
        dense = {split: statistics[split].to_dense(brief=False) for split in SPLITS}
        return dense | _personal_means(task).to_dense(reply.metrics, 1)

    def dense_shapes(self) -> Shapes:
        task = self._federation.task
        shape = task.scoring.statistic().to_dense(brief=False).shape
        return dict.fromkeys(SPLITS, shape) | _personal_means(task).shapes()

    def add_total(self, total: Arrays, participation: Participation) -> None:
        task = self._federation.task
        means = _personal_means(task).from_dense(total)
        if not all(map(task.scores[0].allows, means.values())):
            raise ValueError(f"the {task.scores[0].title} is out of range")
        pooled = {split: task.scoring.from_dense(total[split], brief=False) for split in SPLITS}
        scores = write_site_scores(task, pooled, {})
        self._assessed[TOGETHER] = read_site_scores(task, scores, self._decision)
        self._reported |= {name: {} for name in participation.used} | {TOGETHER: means}

    def result(self, participation: Participation) -> Participation:
        return participation

    def shortcut(self) -> Shortcut:
        """Return what dealt clients leave out: a site assesses the global and its own model."""
        if self._is_assessed or self._federation.experiment.privacy.hides_clients:
            return NO_SHORTCUT
        return Shortcut(omitted_bytes=site_score_bytes(self._federation.task, tables=2))

    def _start(self, variant: ModelSpec | None) -> Arrays:
        """Return what a client trains alone from. Pre-trained weights fit only a whole model."""
        experiment = self._federation.experiment
        if not experiment.evaluate.alone:
            return {}
        spec = variant or self._federation.spec
        if spec.width < 1:
            return build_model(spec, experiment.seed).arrays()
        return initial_model(experiment, spec)

    @property
    def _is_assessed(self) -> bool:
        return self._federation.has_sites or self._federation.experiment.evaluate.alone

    def _reply_bytes(self) -> int:
        assessed = site_score_bytes(self._federation.task, tables=4) if self._is_assessed else 0
        return score_bytes(self._federation) + assessed


def _personal_means(task: Task) -> DenseMeans:
    key = task.scores[0].key
    return DenseMeans((f"personal_{key}", f"personal_validation_{key}", f"personal_{key}_on_all"))
