"""What is logged and shown of a round."""

from typing import Any

from fedmeadow.common.training.plan import TRAIN_LOSS
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.engine import RoundResult
from fedmeadow.strategies.rounds.evaluation import Evaluation


def shown_scores(federation: FederationInfo) -> dict[str, list[str]]:
    """For an event: the scores that a line of progress shows before the accuracy."""
    asked = federation.experiment.evaluate
    lead = federation.task.scoring.lead(
        federation.class_counts("validation" if asked.sealed else "test")
    )
    shown = [f"validation_{asked.select}"] if asked.selects else []
    if lead in federation.task.running[1:]:
        shown.append(lead)
    return {"shown": shown} if shown else {}


def logged_scores(evaluation: Evaluation | None) -> dict[str, Any]:
    """Scores that lack a client stand apart, so that no curve mixes them with the others."""
    if evaluation is None:
        return {}
    if evaluation.missing:
        return {"unscored": sorted(evaluation.missing), "partial": evaluation.scores()}
    return evaluation.scores()


def metrics_line(number: int, result: RoundResult) -> dict[str, Any]:
    attendance = result.training.attendance
    return {
        "round": number,
        "seconds": round(result.seconds, 4),
        "clients": len(attendance.used),
        "failed": len(attendance.failures),
        "train_loss": result.training.metrics.get(TRAIN_LOSS),
        "bytes_up": attendance.bytes_up,
        "bytes_down": attendance.bytes_down,
        **logged_scores(result.evaluation),
        **result.training.logs,
        "cohort": sorted(attendance.asked.values()),
        "failures": dict(sorted(attendance.failures.items())),
    }
