"""Chooses a row's settings by the validation scores of its trials."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import Scores, Summary
from fedmeadow.experiments.comparison.choices import Choice, Trial
from fedmeadow.experiments.comparison.rows import Row, check_rankable, task_of

_SPLIT = "validation"


def choose(row: Row, key: str | None) -> Choice:
    """Return the choice among a row's trials, which have all ended.

    `key` names a score in place of the one that fits the data. The global model's score decides.
    That of the personal models decides where there is no global one, and among equals.
    """
    task = task_of(row.trials)
    check_rankable(key, task)
    presenter = presenter_of(task)
    summaries = [summary for trial in row.trials for summary in trial.summaries]
    score = presenter.scores[key or presenter.compared_by(summaries, _SPLIT)]
    trials = [_scored(row, trial, presenter, score.key) for trial in row.trials]
    sign = 1 if score.higher_is_better else -1

    def merit(place: int) -> tuple[float, ...]:
        trial = trials[place]
        runs = row.trials[place].summaries
        scores = (trial.validation, trial.personal_validation)
        return (
            -sum(len(summary.unscored) for summary in runs),  # fewer clients may be easier ones
            -sum(summary.positive in presenter.missed(summary, _SPLIT) for summary in runs),
            *(-math.inf if value is None else sign * value for value in scores),
            -len(_edges(trial.values, trials)),
        )

    usable = [place for place, trial in enumerate(trials) if not trial.failure]
    values = trials[max(usable, key=merit)].values if usable else {}
    return Choice(
        method=row.method,
        varied=row.varied,
        score=score.key,
        values=values,
        edges={k: end for k, end in _edges(values, trials).items() if _matters(k, values, trials)},
        trials=trials,
    )


def _scored(row: Row, trial: Row, presenter: Presenter, key: str) -> Trial:
    """Return a trial's means over its seeds. If any seed failed, so has the trial."""
    values = {name: value for name, value in trial.varied.items() if name not in row.varied}
    if trial.failures:
        return Trial(values=values, failure=trial.failures[0])
    summaries = trial.summaries
    shared = _mean([_validation_score(summary, key) for summary in summaries])
    personal = _mean(
        [(summary.personal_validation or Scores()).value(key) for summary in summaries]
    )
    if shared is None and personal is None:
        why = f"{trial.label}: It has no validation {presenter.scores[key].title}."
        return Trial(values=values, failure=why)
    return Trial(values=values, validation=shared, personal_validation=personal)


def _validation_score(summary: Summary, key: str) -> float | None:
    value = (summary.validation or Scores()).value(key)
    return summary.value(f"{_SPLIT}_{key}") if value is None else value


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def _edges(values: Mapping[str, Any], trials: Sequence[Trial]) -> dict[str, str]:
    """Return the keys whose value is the "lowest" or the "highest" of several numbers."""
    edges = {}
    for key, value in values.items():
        grid = [trial.values[key] for trial in trials]
        numbers = {number for number in grid if type(number) in (int, float)}
        if len(numbers) > 1 and value in (min(numbers), max(numbers)):
            edges[key] = "lowest" if value == min(numbers) else "highest"
    return edges


def _matters(key: str, values: Mapping[str, Any], trials: Sequence[Trial]) -> bool:
    """Say whether any score changes where only this one of the `values` does."""
    along = [trial for trial in trials if trial.values | {key: values[key]} == values]
    return len({(trial.validation, trial.personal_validation) for trial in along}) > 1
