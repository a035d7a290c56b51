"""The rows that a comparison's folder holds beyond those that a command names."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedmeadow.common.config.settings import AUTO, Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.experiments.comparison import Row, check_current, check_on_sites, reads, stored_runs
from fedmeadow.server.job import Job, stored_experiment

_NO_SETTING = (
    *("format", "auto.", "method", "seed", "train.device", "faults.", "log."),
    *("evaluate.every", "evaluate.last", "evaluate.sealed", "evaluate.alone"),
)


def earlier_rows(named: Sequence[Row], out: Path, real: bool, notices: Notices) -> list[Row]:
    """Return those that today's data and code would give again. Each other one gets a caveat."""
    kept = []
    folders = {path.parent for path in out.glob("*/seed-*")} - {row.folder for row in named}
    for folder in sorted(folders):
        try:
            runs = stored_runs(folder)
            if runs:
                row = _read_row(folder, stored_experiment(runs[0][1]), real)
                _require_same_source(row, named)
                kept.append(row)
        except InputError as error:
            notices.caveat(f"{folder.name} is set apart. {error}")
    if kept:
        _show_other_settings(named, kept)
    return kept


def _read_row(folder: Path, first: Experiment, real: bool) -> Row:
    settings = first.to_flat()
    keys = re.findall(r",([a-z0-9.-]+)=", folder.name)
    method = AUTO if folder.name.partition(",")[0] == AUTO else first.method
    row = Row(method, {key: settings[key] for key in keys if key in settings}, folder)
    for seed, run in stored_runs(folder):
        job = Job(experiment=stored_experiment(run), out=run.path, resume=True)
        row.jobs.append(job)
        summary = run.read_summary()
        if summary and summary.status == "completed":
            (check_on_sites if real else check_current)(job)
            row.runs[seed] = run, summary
        elif summary and summary.status == "failed":
            row.failures.append(f"{row.label}, seed {seed}: {summary.error}")
    return row


def _require_same_source(row: Row, named: Sequence[Row]) -> None:
    """Unless the user has asked to compare sources, by varying them."""
    source = row.jobs[0].experiment.data.source
    rows = [row, *named]
    varied = any("data.source" in one.varied for one in rows)
    if not varied and source != named[0].jobs[0].experiment.data.source:
        raise InputError(f"It was trained on {source}.")


def _show_other_settings(named: Sequence[Row], kept: Sequence[Row]) -> None:
    """An earlier command may have set a key otherwise. It then gets a column, as if varied."""
    rows = [(row, _settings(row.jobs[0])) for row in (*named, *kept)]
    keys = {key for row, _ in rows for key in row.varied}
    for place in range(len(named), len(rows)):
        for key, value in rows[place][1].items():
            others = [own[key] for _, own in rows[:place] if key in own]
            if others and value not in others and not key.startswith(_NO_SETTING):
                keys.add(key)
    for row, own in rows:
        row.varied |= {key: own[key] for key in sorted(keys - row.varied.keys()) if key in own}


def _settings(job: Job) -> dict[str, object]:
    experiment = stored_experiment(job.folder) if job.folder.config.exists() else job.experiment
    return {key: value for key, value in experiment.to_flat().items() if reads(experiment, key)}
