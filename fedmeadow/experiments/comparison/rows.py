"""A comparison's rows, and which of the runs in its folder may stand in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedmeadow.common.config.settings import AUTO, Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.common.text import some, spell
from fedmeadow.experiments.reuse import check_current, check_on_sites
from fedmeadow.server.events import Report, note_event
from fedmeadow.server.job import Job, stored_experiment
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.run_folder import RunFolder

# Keys in which two rows may differ without that being worth a column.
_NO_SETTING = (
    "format",
    "auto.",
    "method",
    "seed",
    "train.device",
    "faults.",
    "log.",
    "evaluate.every",
    "evaluate.last",
    "evaluate.sealed",
    "evaluate.alone",
)


@dataclass
class Row:
    """One method at one choice of the varied keys, over all seeds."""

    method: str
    varied: dict[str, Any]  # only the keys that this method reads
    folder: Path | None = None
    jobs: list[Job] = field(default_factory=list)  # the runs that are asked for
    runs: dict[int, tuple[RunFolder, Summary]] = field(default_factory=dict)  # by seed
    failures: list[str] = field(default_factory=list)

    @property
    def completed(self) -> list[tuple[RunFolder, Summary]]:
        """The completed runs, in the order of their seeds."""
        return [self.runs[seed] for seed in sorted(self.runs)]

    @property
    def summaries(self) -> list[Summary]:
        """The summaries of the completed runs."""
        return [summary for _, summary in self.completed]

    @property
    def label(self) -> str:
        """The method and its varied values, which name the row."""
        return " ".join([self.method, *(f"{k}={spell(v)}" for k, v in self.varied.items())])

    def fail(self, seed: int, why: str, report: Report) -> None:
        """Count one seed's run as failed, even if it was completed, and say why."""
        self.runs.pop(seed, None)
        reason = f"{self.label}, seed {seed}: {why}"
        self.failures.append(reason)
        report(note_event(f"Failed: {reason}") | {"failure": True})


def stored_runs(row_folder: Path) -> dict[int, RunFolder]:
    """Return the runs in a row's folder, in the order of their seeds."""
    found = ((path.name.removeprefix("seed-"), path) for path in row_folder.glob("seed-*"))
    runs = {int(seed): RunFolder(path) for seed, path in found if seed.isdecimal()}
    return {seed: runs[seed] for seed in sorted(runs) if runs[seed].config.is_file()}


def settings_read(experiment: Experiment) -> dict[str, Any]:
    """Return the settings by dotted key, without those that no method of the experiment reads."""
    settings = experiment.to_flat()
    if experiment.distill.proxy:  # `[distill]` is always there, but has this only if it is used
        return settings
    return {key: value for key, value in settings.items() if not key.startswith("distill.")}


def earlier_rows(named: Sequence[Row], out: Path, real: bool, notices: Notices) -> list[Row]:
    """Return the rows in `out` beyond the `named` ones that today's data and code would give again.

    Each other one is set apart with a caveat.
    """
    kept = []
    folders = {path.parent for path in out.glob("*/seed-*")} - {row.folder for row in named}
    for folder in sorted(filter(stored_runs, folders)):
        try:
            row = _read_row(folder, real)
            _require_same_source(row, named)
            kept.append(row)
        except InputError as error:
            notices.caveat(f"{folder.name} is set apart. {error}")
    if kept:
        _show_other_settings(named, kept)
    return kept


def leave_out_other_data(rows: Sequence[Row], report: Report) -> None:
    """Fail the runs on real sites that had other sites or other data than the latest run."""
    alike: dict[int, list[tuple[float, Row, int, set[tuple[str, str]]]]] = {}
    for row in rows:
        for seed, (folder, _) in list(row.runs.items()):
            try:
                sites = Checkpoint.load(folder.checkpoint).sites
            except InputError:
                sites = None
            if sites is None:
                row.fail(seed, "no checkpoint names its sites.", report)
                continue
            held = {(name, info.data_digest) for name, info in sites.infos.items()}
            run = (folder.summary.stat().st_mtime, row, seed, held)
            alike.setdefault(sites.image_size, []).append(run)  # a digest depends on that size
    for runs in alike.values():
        *_, latest = max(runs, key=lambda run: run[0])
        for _, row, seed, held in runs:
            others = sorted({name for name, _ in held ^ latest})
            if others:
                row.fail(seed, f"the latest run had other data at {some(others)}.", report)


def leave_out_other_coverage(rows: Sequence[Row], report: Report) -> None:
    """Fail the runs whose scores lack a client that like runs cover, since they do not compare."""
    alike: dict[tuple[int, str], list[tuple[Row, set[str]]]] = {}
    for row in rows:
        limits = str(row.jobs[0].experiment.model.limits)  # these leave clients out on purpose
        for seed, (_, summary) in row.runs.items():
            if summary.value(presenter_of(summary.task).basic.key) is not None:
                alike.setdefault((seed, limits), []).append((row, set(summary.unscored)))
    for (seed, _), runs in sorted(alike.items()):
        in_none = set.intersection(*(unscored for _, unscored in runs))
        for row, unscored in runs:
            if unscored != in_none:
                lacking = some(sorted(unscored - in_none))
                row.fail(
                    seed, f"its scores leave out {lacking}, and the other runs' do not.", report
                )


def _read_row(folder: Path, real: bool) -> Row:
    runs = stored_runs(folder)
    first = stored_experiment(runs[min(runs)])
    settings = first.to_flat()
    keys = re.findall(r",([a-z0-9.-]+)=", folder.name)
    method = AUTO if folder.name.partition(",")[0] == AUTO else first.method
    row = Row(method, {key: settings[key] for key in keys if key in settings}, folder)
    for seed, run in runs.items():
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
    """Refuse a row of another source, unless the user compares sources by varying them."""
    source = row.jobs[0].experiment.data.source
    is_varied = any("data.source" in other.varied for other in (row, *named))
    if not is_varied and source != named[0].jobs[0].experiment.data.source:
        raise InputError(f"It was trained on {source}.")


def _show_other_settings(named: Sequence[Row], kept: Sequence[Row]) -> None:
    """Give a column, as if it were varied, to each key that an earlier command set otherwise."""
    rows = [*named, *kept]
    by_row = []
    for row in rows:
        job = row.jobs[0]
        experiment = stored_experiment(job.folder) if job.folder.config.exists() else job.experiment
        by_row.append(settings_read(experiment))
    keys = {key for row in rows for key in row.varied}
    for place in range(len(named), len(rows)):
        for key, value in by_row[place].items():
            others = [settings[key] for settings in by_row[:place] if key in settings]
            if others and value not in others and not key.startswith(_NO_SETTING):
                keys.add(key)
    for row, settings in zip(rows, by_row, strict=True):
        row.varied |= {
            key: settings[key] for key in sorted(keys - row.varied.keys()) if key in settings
        }
