"""What a client puts under the masks: its ordinary reply, as arrays that add up."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmeadow.client.site_info import count_holding
from fedmeadow.client.worker import ClientData
from fedmeadow.common.arrays import Arrays, nest
from fedmeadow.common.errors import ExperimentError, RunError
from fedmeadow.common.models.spec import task_of
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.protocol.messages import (
    EvaluateReply,
    EvaluateRequest,
    QueryReply,
    ReleaseReply,
    Reply,
    Request,
    TrainReply,
)
from fedmeadow.strategies.aggregation import summands
from fedmeadow.strategies.aggregation.aggregator import update_of, weigher_of
from fedmeadow.strategies.aggregation.bound import bounded
from fedmeadow.strategies.aggregation.checks import DeltaCheck
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import parts_from_json


def census_summands(client: ClientData) -> Arrays:
    worker = client.worker
    if not worker.experiment.privacy.pools_counts:
        raise ExperimentError("This experiment lets no counts of classes leave a client.")
    dense = {}
    for split, own in count_holding(worker.federation, client.name):
        dense[split] = np.zeros(len(worker.spec.cells))
        dense[split][list(own)] = list(own.values())
    return dense


def reply_summands(client: ClientData, request: Request, reply: Reply) -> Arrays:
    experiment = client.worker.experiment
    task = task_of(client.worker.spec)
    parts = parts_from_json(request.parts)
    match reply:
        case TrainReply(own, scores):
            update = _as_the_server_would(own, parts, experiment.train.max_update_norm)
            brief = summands.score_summands(task, scores, brief=True) if scores else {}
            return summands.update_summands(update) | brief
        case EvaluateReply(_, _, sums) if isinstance(request, EvaluateRequest) and request.step:
            return {summands.step_name(name): own for name, own in sums.items()}
        case EvaluateReply(_, _, scores):
            return summands.score_summands(task, scores, brief=False)
        case QueryReply(answer) if experiment.privacy.pools_counts:
            counts = census_summands(client)["train"]
            [part] = parts
            held = counts * (counts >= part.declares.least_reported)
            return nest(summands.ANSWER, answer) | {summands.HELD: held}
        case QueryReply(answer):
            return nest(summands.ANSWER, answer)
        case ReleaseReply():
            return summands.release_summands(task, reply) if experiment.privacy.pools_counts else {}


def _as_the_server_would(own: Contribution, parts: Sequence[Part], bound: float) -> Contribution:
    """Once it is masked, nobody can weigh an update, or keep a diverged one out of the sum."""
    delta = own.delta
    try:
        own = replace(own, weight=weigher_of(parts).weight(update_of(own)))
        expected = {name: delta.origin[name] for name in delta}
        DeltaCheck(expected, delta.layout, ours=True)(own)
    except ValueError as error:
        raise RunError(str(error)) from None
    return bounded(own, bound)[0] if bound else own
