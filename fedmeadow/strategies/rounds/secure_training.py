"""One round of training under `privacy.secure`: the server gets only the cohort's mean."""

from contextlib import closing

from fedmeadow.strategies.aggregation import summands
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.evaluation import Evaluation
from fedmeadow.strategies.rounds.secure_sum import impossible, secure_sum
from fedmeadow.strategies.rounds.state import ServerState
from fedmeadow.strategies.rounds.training import TrainResult, open_round


def secure_round(
    context: RoundContext, state: ServerState, evaluate_first: bool
) -> tuple[ServerState, TrainResult]:
    assert context.federation is not None
    opened = open_round(context, state, evaluate_first)
    task = f"round {opened.number}"
    aggregation = opened.aggregation
    with closing(aggregation):
        model = aggregation.shapes
        layout = aggregation.layout
        shapes = summands.update_shapes(model, layout, aggregation.statistics_shapes)
        shapes |= (
            summands.score_shapes(context.federation.task, brief=True) if evaluate_first else {}
        )
        total, attendance = secure_sum(context, task, opened.cohort, opened.requests, shapes)
        attendance.passed_over = opened.passed_over
        scores = Evaluation(context.federation, attendance) if evaluate_first else None
        try:
            reduction, summed = summands.read_update(total, model, layout)
            aggregation.take_secure_sum(attendance.used, reduction, summed)
            if scores:
                scores.add_total(summands.read_scores(context.federation.task, total, brief=True))
        except ValueError as error:
            raise impossible(task, error) from None
        return opened.close(TrainResult(summed.metrics, attendance, scores_before=scores))
