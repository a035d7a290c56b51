"""The scores that a client reports when it has got the released model, and how they are read."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, nest, unnest
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import (
    Assessment,
    Described,
    Outputs,
    Scoring,
    Statistic,
    with_their_intervals,
)

GLOBAL = "global"
PERSONAL = "personal"
ALONE = "alone"
POOLED = "pooled"  # the personal model's sums, which the server adds up
_GAIN = "gain/"  # of the global and of the personal model, over the one that was trained alone
_SPLITS = ("test", "validation")


def write_site_scores(
    task: Task, personal: Mapping[str, Statistic], tested: Mapping[str, Outputs]
) -> Arrays:
    """Return what a client sends.

    Args:
        task: The model's task.
        personal: The personal model's statistic, by split.
        tested: The outputs on the test examples of each model that gets an assessment.
    """
    scoring = task.scoring
    compact = {split: statistic.to_compact() for split, statistic in personal.items()}
    arrays = nest(f"{scoring.statistic_name}/", compact)
    for model, outputs in tested.items():
        assessment = scoring.assess_here(outputs)
        arrays |= nest(f"{model}/", {"table": assessment.table, "totals": assessment.totals})
        if model != ALONE and ALONE in tested:
            arrays[_GAIN + model] = scoring.gain(outputs, tested[ALONE])
    if PERSONAL in tested:
        arrays |= nest(f"{POOLED}/", scoring.personal_sums(tested[PERSONAL]))
    return arrays


def site_score_bytes(task: Task, tables: int) -> int:
    """Return what a client's sums and so many assessments take, beside its statistics."""
    blank = task.scoring.untested()
    sums = task.scoring.personal_sums(task.scoring.no_examples).values()
    return tables * (blank.table.nbytes + blank.totals.nbytes) + sum(array.nbytes for array in sums)


def personal_statistics(task: Task, arrays: Arrays) -> dict[str, Statistic]:
    """Return the personal model's statistic by split, from what a client sent."""
    compact = unnest(f"{task.scoring.statistic_name}/", arrays)
    return {split: task.scoring.from_compact(compact[split]) for split in _SPLITS}


def read_site_scores(
    task: Task,
    arrays: Arrays,
    decision: Decision,
    announced: Mapping[str, Mapping[int, int]] | None = None,
) -> Described:
    """Return a client's scores as plain JSON.

    Raises:
        ValueError: They cannot be of the examples that it has `announced`, by split and cell.
    """
    scoring = task.scoring
    counts = None
    if announced:
        counts = np.array([announced["test"].get(cell, 0) for cell in range(len(task.cells))])
    scores: Described = {}
    for model in (GLOBAL, PERSONAL, ALONE):
        sent = unnest(f"{model}/", arrays)
        if sent:
            scores[model] = _read_assessment(scoring, sent, counts).describe(decision)
        if _GAIN + model in arrays:
            scores[model]["gain"] = _read_gain(task, arrays[_GAIN + model])
    statistics = personal_statistics(task, arrays)
    if announced and any(statistics[split].counts() != announced[split] for split in _SPLITS):
        raise ValueError("its confusion counts are not of the examples that it announced")
    sums = unnest(f"{POOLED}/", arrays)
    if sums:
        scoring.check_personal_sums(sums, statistics["test"])
    return scores | {
        scoring.statistic_name: {
            split: statistic.to_compact().tolist() for split, statistic in statistics.items()
        },
        POOLED: {name: array.tolist() for name, array in sums.items()},
    }


def pool_personal_scores(
    task: Task, by_client: Mapping[str, Described], split: str, decision: Decision
) -> Described | None:
    """Score each personal model on its own client's examples, with all answers counted together."""
    scoring = task.scoring
    reports = [report for _, report in sorted(by_client.items())]
    statistic = scoring.statistic()
    for report in reports:
        compact = report[scoring.statistic_name][split]
        if compact:
            statistic.add(scoring.from_compact(np.array(compact)))
    if not statistic.counts():
        return None
    by_site = [report.get(POOLED, {}) for report in reports]
    sums: Arrays = {}
    if split == "test" and all(by_site):
        sums = {name: np.sum([site[name] for site in by_site], axis=0) for name in by_site[0]}
    return scoring.personal_scores(statistic, sums, decision)


def _read_assessment(scoring: Scoring, sent: Arrays, counts: Array | None) -> Assessment:
    table = np.array(sent["table"], np.float64)
    totals = np.array(sent["totals"], np.float64)
    blank = scoring.untested()
    if (table.shape, totals.shape) != (blank.table.shape, blank.totals.shape):
        raise ValueError("its scores have the wrong shape")
    assessment = replace(blank, table=table, totals=totals)
    if not (((totals >= 0) & (totals < 2**40)).all() and scoring.is_possible(assessment, counts)):
        raise ValueError("its scores are impossible")
    return assessment


def _read_gain(task: Task, table: Array) -> Described:
    widths = np.array([[score.highest - score.lowest] for score in task.scores])
    if table.shape != (len(widths), 3) or np.isinf(table).any() or (np.abs(table) > widths).any():
        raise ValueError("its gain over training alone is impossible")
    return with_their_intervals((score.key for score in task.scores), table)
