"""What is logged and shown of a round."""

from collections.abc import Mapping
from typing import Any

from fedmeadow.common.tasks.figures import Figure
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.text import some
from fedmeadow.common.training.plan import EFFECTIVE_STEPS, TRAIN_LOSS
from fedmeadow.server.events import Event
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.engine import RoundResult
from fedmeadow.strategies.rounds.evaluation import Evaluation


def metrics_line(number: int, result: RoundResult) -> dict[str, Any]:
    """Return a round's line of metrics.jsonl."""
    participation = result.training.participation
    means = result.training.metrics
    reported = {key: means[key] for key in sorted(means.keys() - {TRAIN_LOSS, EFFECTIVE_STEPS})}
    return {
        "round": number,
        "seconds": round(result.seconds, 4),
        "clients": len(participation.used),
        "failed": len(participation.failures),
        "train_loss": means.get(TRAIN_LOSS),
        "bytes_up": result.bytes_up,
        "bytes_down": result.bytes_down,
        **logged_scores(result.evaluation),
        **({"reported": reported} if reported else {}),
        **result.training.logs,
        "cohort": sorted(participation.asked.values()),
        "failures": dict(sorted(participation.failures.items())),
    }


def logged_scores(evaluation: Evaluation | None) -> dict[str, Any]:
    """Return the scores to log. Those that lack a client stand apart, so no curve mixes them."""
    if evaluation is None:
        return {}
    if evaluation.missing:
        return {"unscored": sorted(evaluation.missing), "partial": evaluation.scores()}
    return evaluation.scores()


class ScoreEvents:
    """Makes the events that carry scores. Each has them `in_words`, for a line of progress."""

    def __init__(self, federation: FederationInfo) -> None:
        presenter = presenter_of(federation.task.name)
        asked = federation.experiment.evaluate
        counts = federation.class_counts("validation" if asked.sealed else "test")
        self._rounds = federation.experiment.rounds
        self._basic = presenter.basic
        self._shown = presenter.in_brief(federation.task.scoring.lead(counts))
        self._selecting = presenter.scores.get(asked.select)

    def round(self, line: Mapping[str, Any]) -> Event:
        """Return the event of a round that has ended, from its line of metrics."""
        event = {"event": "round", "rounds": self._rounds, **line}
        is_scored = {self._basic.key, f"validation_{self._basic.key}", "partial"} & line.keys()
        return self._with_words(event) if is_scored else event

    def scored(self, number: int, scores: Mapping[str, Any]) -> Event:
        """Return the event of an earlier round's `logged_scores`, which came late."""
        event = {"event": "scored", "round": number, self._basic.key: None, **scores}
        return self._with_words(event)

    def stage(self, name: str, evaluation: Evaluation) -> Event:
        """Return the event of the model's scores after a finish."""
        event: Event = {"event": "stage", "name": name, self._basic.key: None}
        event |= evaluation.scores()
        if evaluation.missing:
            event["unscored"] = sorted(evaluation.missing)
        return self._with_words(event)

    def _with_words(self, event: Event) -> Event:
        values = event.get("partial", event)
        basic = self._basic.key
        is_sealed = values.get(basic) is None and f"validation_{basic}" in values
        prefix = "validation_" if is_sealed else ""
        shown = [(prefix, score) for score in self._shown]
        if self._selecting:
            shown.insert(0, ("validation_", self._selecting))
        pieces = []
        for split, score in dict.fromkeys(shown):
            if split + score.key in values or (split, score) == (prefix, self._basic):
                figure = Figure(score, values.get(split + score.key))
                pieces.append(f"{split.replace('_', ' ')}{score.title} {figure.in_words(2)}")
        covered = f" without {some(event['unscored'])}" if "unscored" in event else ""
        return event | {"in_words": "  ".join(pieces) + covered}
