"""One round of training on the server: from a state, through the clients, to the next state."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from flwr.app import RecordDict

from fedmeadow.common.arrays import Arrays, Layout, nest
from fedmeadow.common.protocol.codec import decode_train_reply
from fedmeadow.common.protocol.messages import TrainRequest
from fedmeadow.strategies.aggregation.aggregator import Aggregation, Logs
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import FitsSubModels, policy_of
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.evaluation import (
    Evaluation,
    MetricMeans,
    check_announced,
    score_bytes,
)
from fedmeadow.strategies.rounds.exchange import Attendance, Exchange, absent_clients
from fedmeadow.strategies.rounds.sampling import Names
from fedmeadow.strategies.rounds.state import ServerState


@dataclass(frozen=True)
class TrainResult:
    metrics: dict[str, float]  # the clients' numbers, averaged over their examples
    attendance: Attendance = field(default_factory=Attendance)
    logs: Logs = field(default_factory=dict)
    scores_before: Evaluation | None = None  # with `evaluate_first`: of the model as it was sent


@dataclass(frozen=True)
class OpenRound:
    """A round whose requests are ready to leave."""

    context: RoundContext
    before: ServerState
    cohort: Names
    passed_over: list[str]
    sub_models: dict[str, SubModel]
    requests: dict[str, TrainRequest]
    aggregation: Aggregation  # the caller closes it

    @property
    def number(self) -> int:
        return self.before.round + 1

    def close(self, result: TrainResult) -> tuple[ServerState, TrainResult]:
        """When the aggregation has all that it will get."""
        context = self.context
        attendance = result.attendance
        model, logs = self.aggregation.result(context.spending.blur if context.spending else None)
        if self.number == 1:  # each client gets them once, with whichever message reaches it first
            attendance.bytes_down += len(context.clients()) * context.frozen.size
        accepted = {**self.before.accepted, **dict.fromkeys(attendance.used, self.number)}
        state = ServerState.of(self.number, model, context.parts, accepted)
        return state, replace(result, logs=logs)


def training_round(
    context: RoundContext, state: ServerState, evaluate_first: bool = False
) -> Exchange[tuple[ServerState, TrainResult]]:
    """An update's way on the server. `MeadowClient.train` is its way at a client."""
    opened = open_round(context, state, evaluate_first)
    aggregation = opened.aggregation
    with closing(aggregation):
        attendance = Attendance(passed_over=opened.passed_over)
        requests = opened.requests
        encoder = context.encoder()
        replies = yield attendance.address(opened.cohort, requests, encoder)

        means = MetricMeans()
        scores = Evaluation(context.federation, attendance)

        def use(client: str, content: RecordDict) -> None:
            own = _layout_of(opened.sub_models.get(client), aggregation.layout)
            reply = decode_train_reply(client, content, requests[client].model, own)
            contribution = reply.contribution
            _check_samples(context, client, contribution.samples)
            if evaluate_first:
                scores.add_scores(client, reply.scores)
            if reply.partial_sum and requests[client].sum_on_node:
                aggregation.add_summed(contribution, reply.partial_sum)
            else:
                aggregation.add(contribution)
            means.add(contribution.metrics, contribution.samples)

        attendance.collect(replies, use)
        attendance.require(f"round {opened.number}", context.quorum)
        before = scores if evaluate_first else None
        return opened.close(TrainResult(means.result(), attendance, scores_before=before))


def open_round(context: RoundContext, state: ServerState, evaluate_first: bool) -> OpenRound:
    parts = context.parts
    federation = context.federation
    number = state.round + 1
    state.lend_to(parts)
    clients = context.clients()
    cohort, passed_over = _draw_cohort(context, number, clients)
    sub_models = _assign_sub_models(parts, cohort.values(), number)
    bound = federation.experiment.train.max_update_norm if federation else 0.0
    aggregation = Aggregation(
        *(parts, state.model, number, len(clients)),
        layout=federation.layout(state.model) if federation else None,
        sub_models=sub_models,
        scratch=context.scratch,
        bound=bound,
    )
    common = TrainRequest(
        model=state.model,
        round=number,
        parts=parts_to_json(parts),
        reply_bytes=_reply_bytes(context, state.model, aggregation, evaluate_first),
        evaluate_first=evaluate_first,
        omit_frozen=context.omit_frozen,
        sum_on_node=context.sum_on_node and not (bound or context.privacy.secure),
        released_round=context.released_round,
    )
    requests = _requests(common, parts, cohort.values(), sub_models, state)
    return OpenRound(context, state, cohort, passed_over, sub_models, requests, aggregation)


def _draw_cohort(context: RoundContext, number: int, clients: Names) -> tuple[Names, list[str]]:
    if any(part.declares.pools_data for part in context.parts):
        first = min(clients, key=clients.__getitem__)
        return {first: clients[first]}, []
    return context.sampling.cohort(number, clients, absent_clients(context.grid))


def _assign_sub_models(
    parts: Sequence[Part], cohort: Iterable[str], number: int
) -> dict[str, SubModel]:
    policy = policy_of(parts)
    if not policy:
        return {}
    specs = {client: policy.federation.assigned[client] for client in cohort}
    sub_models = {spec: policy.sub_model(spec, number) for spec in set(specs.values())}
    return {client: sub_models[spec] for client, spec in specs.items()}


def _requests(
    common: TrainRequest,
    parts: Sequence[Part],
    cohort: Iterable[str],
    sub_models: dict[str, SubModel],
    state: ServerState,
) -> dict[str, TrainRequest]:
    """A sub-model is cut once, however many clients get it."""

    def cut(sub_model: SubModel | None) -> TrainRequest:
        payloads: Arrays = {}
        for part in parts:
            payload = part.payload()
            if sub_model and isinstance(part, FitsSubModels):
                payload = part.narrow(payload, sub_model)
            payloads |= nest(f"{part.name}/", payload)
        if sub_model is None:
            return replace(common, payloads=payloads)
        model = sub_model.cut(common.model)
        return replace(common, payloads=payloads, model=model, variant=sub_model.spec.label)

    shared: dict[int, TrainRequest] = {}
    requests = {}
    for client in cohort:
        sub_model = sub_models.get(client)
        key = id(sub_model)
        if key not in shared:
            shared[key] = cut(sub_model)
        requests[client] = replace(shared[key], state_version=state.accepted.get(client, 0))
    return requests


def _layout_of(sub_model: SubModel | None, whole: Layout) -> Layout:
    if sub_model is None:
        return whole
    return Layout({name: whole[sub_model.prefix + name] for name in sub_model.indices})


def _reply_bytes(
    context: RoundContext, model: Arrays, aggregation: Aggregation, with_scores: bool
) -> int:
    returned = aggregation.layout.unfrozen(model) if context.omit_frozen else model
    statistics = 4 * sum(map(math.prod, aggregation.statistics_shapes.values()))
    scores = score_bytes(context.federation) if with_scores else 0
    return sum(array.nbytes for array in returned.values()) + statistics + scores


def _check_samples(context: RoundContext, client: str, samples: int) -> None:
    if not any(part.declares.pools_data for part in context.parts):
        check_announced(context.federation, client, "train", samples)
    if not samples:
        raise ValueError("it has no training examples")
