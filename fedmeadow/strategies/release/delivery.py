"""Handing the released models to the clients."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.pretrained import initial_model
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.codec import decode_release_reply
from fedmeadow.common.protocol.messages import ReleaseRequest
from fedmeadow.common.tasks.decision import LIKELIEST, Decision
from fedmeadow.common.tasks.site_scores import read_site_scores, site_score_bytes
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.aggregation import summands
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.roles import policy_of
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.evaluation import Evaluation, check_scores, score_bytes
from fedmeadow.strategies.rounds.exchange import Attendance
from fedmeadow.strategies.rounds.queries import Queries
from fedmeadow.strategies.rounds.secure_sum import impossible

TOGETHER = ""  # in a `Delivery`, it stands for all clients of a secure sum


@dataclass(frozen=True)
class ReleasedModel:
    variant: ModelSpec | None
    model: Arrays
    trained: Arrays  # before the finishes
    stages: dict[str, Evaluation] = field(default_factory=dict)  # as trained, and by finish
    decision: Decision = LIKELIEST
    temperature: float | None = None  # if it was calibrated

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
    assessed: dict[str, dict[str, Any]] = field(default_factory=dict)  # by `read_site_scores`


def describe_undelivered(missed: Mapping[str, str]) -> str:
    return (
        f"The release did not reach {list_failures(missed)}. The scores by client leave that "
        "out. Resume the run to deliver the models."
    )


def deliver(
    queries: Queries, models: Sequence[ReleasedModel], only: Container[str] | None = None
) -> Delivery:
    """Each client makes its personal model, and says how that and the global one serve it."""
    parts = queries.context.parts
    federation = queries.context.federation
    reported: dict[str, dict[str, float]] = {}
    assessed = {}
    everyone = Attendance()

    def use(client: str, content: RecordDict) -> None:
        reply = decode_release_reply(content)
        if federation:
            check_scores(federation.task, reply.metrics)
        if federation and not federation.hidden:
            known = federation.counts.get(client)
            announced = dict(known) if known else None
            decision = models[0].decision
            assessed[client] = read_site_scores(federation.task, reply.scores, decision, announced)
        reported[client] = reply.metrics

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
            pooled={"counts": queries.class_counts, "tested": _tested(federation)},
            decision=one.decision.model_dump_json(),
            start=_start(federation, one.variant),
            reply_bytes=_reply_bytes(federation),
        )
        takers = {name for name in clients if variants[name] == one.variant}
        asked = queries.about(one.variant, takers)
        if federation and queries.context.privacy.pools_counts and only is None:
            attendance, means, together = _release_securely(
                asked, federation, request, one.decision
            )
            reported |= {name: {} for name in attendance.used} | {TOGETHER: means}
            assessed[TOGETHER] = together
        else:
            attendance = asked.ask(request, use)
        everyone.asked |= attendance.asked
        everyone.used += attendance.used
        everyone.failures |= attendance.failures
    if only is None:
        everyone.require("the release", queries.context.quorum)
    return Delivery(reported, dict(sorted(everyone.failures.items())), assessed)


def _release_securely(
    queries: Queries, federation: FederationInfo, request: ReleaseRequest, decision: Decision
) -> tuple[Attendance, dict[str, float], dict[str, Any]]:
    """Also the personal models' mean scores, and their answers counted together."""
    shapes = summands.release_shapes(federation.task)
    task = "the release"
    total, attendance = queries.ask_securely(task, request, shapes)
    try:
        reply = summands.read_release(federation.task, total)
        together = read_site_scores(federation.task, reply.scores, decision)
    except ValueError as error:
        raise impossible(task, error) from None
    return attendance, reply.metrics, together


def _start(federation: FederationInfo | None, variant: ModelSpec | None) -> Arrays:
    """What a client trains alone from. Pre-trained weights fit only a whole model."""
    if not (federation and federation.experiment.evaluate.alone):
        return {}
    experiment = federation.experiment
    spec = variant or federation.spec
    if spec.width < 1:
        return build_model(spec, experiment.seed).arrays()
    return initial_model(experiment, spec)


def _tested(federation: FederationInfo | None) -> Array:
    return federation.class_counts("test") if federation else np.zeros(0)


def _reply_bytes(federation: FederationInfo | None) -> int:
    if not (federation and (federation.has_sites or federation.experiment.evaluate.alone)):
        return score_bytes(federation)
    return score_bytes(federation) + site_score_bytes(federation.task)
