"""Many runs on identical partitions: methods, times the values of varied keys, times seeds."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmeadow.common.config import Experiment
from fedmeadow.common.config_file import read_tables
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.text import spell
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment
from fedmeadow.strategies.registry import split_method

if TYPE_CHECKING:
    from fedmeadow.launch.preflight import Checked

MOST_RUNS = 10_000


@dataclass
class Row:
    """One method at one choice of the varied keys, over all seeds."""

    method: str
    varied: dict[str, Any]  # only the keys that this method reads
    jobs: list[Job] = field(default_factory=list)
    summaries: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return " ".join([self.method, *(f"{k}={spell(v)}" for k, v in self.varied.items())])


def plan_comparison(
    file: Path | None,
    overrides: Mapping[str, Any],
    methods: Sequence[str],
    seeds: int,
    vary: Mapping[str, Sequence[Any]],
    out: Path,
) -> list[Row]:
    """Every run is checked before the first one starts."""
    for key, flag in (("method", "--methods"), ("seed", "--seeds")):
        if key in vary:
            raise InputError(f"'{key}' cannot be varied. Use {flag}.")
    count = len(methods) * seeds * math.prod(map(len, vary.values()))
    if not 0 < count <= MOST_RUNS:
        raise InputError(f"This comparison has {count:,} runs. It must have 1 to {MOST_RUNS:,}.")
    if out.is_file() or RunFolder(out).config.exists():
        raise InputError(f"{out} is a file or a single run. A comparison needs its own folder.")
    for method in methods:  # before the first good one loads PyTorch
        split_method(method)
    rows: dict[str, Row] = {}
    used: set[str] = set()
    for method, *values in product(methods, *vary.values()):
        varied = dict(zip(vary, values, strict=True))
        settings = {**overrides, **varied, "method": method}
        experiment = make_experiment(read_tables(file, settings))
        row = Row(experiment.method, {k: v for k, v in varied.items() if _reads(experiment, k)})
        used |= row.varied.keys()
        if rows.setdefault(row.label, row) is row:
            for seed in range(experiment.seed, experiment.seed + seeds):
                folder = out / _folder_name(row.label) / f"seed-{seed}"
                whole = experiment.changed(seed=seed).to_flat()
                row.jobs.append(plan_job(None, whole, folder, resume=True))
    if idle := sorted(vary.keys() - used):
        raise InputError(f"None of these methods reads '{idle[0]}', so varying it changes nothing.")
    return list(rows.values())


def run_comparison(
    rows: list[Row], out: Path, launch: Callable[[Job], None], report: Report
) -> None:
    """Seed by seed, so that an early stop leaves every row with some result."""
    from fedmeadow.launch.preflight import preflight

    queue = [(row, row.jobs[index]) for index in range(len(rows[0].jobs)) for row in rows]
    checked = {job.out: preflight(job) for _, job in queue}
    for number, (row, job) in enumerate(queue, start=1):
        title = f"{row.label}, seed {job.experiment.seed}"
        if not (job.resume and job.folder.completed_summary()):
            report({"event": "note", "text": f"[{number}/{len(queue)}] {title}"})
            try:
                launch(_with_shared_training(job, checked[job.out], out))
            except (InputError, RunError) as error:
                row.failures.append(f"{title}: {error}")
                report({"event": "note", "text": f"Failed: {error}"})
        if summary := job.folder.completed_summary():
            row.summaries.append(summary)


def _reads(experiment: Experiment, key: str) -> bool:
    # `[distill]` is always there, but has a proxy only if a method uses it.
    idle = key.startswith("distill.") and not experiment.distill.proxy
    return key in experiment.to_flat() and not idle


def _with_shared_training(job: Job, checked: "Checked", out: Path) -> Job:
    from fedmeadow.server.shared_training import inherit_training

    if not job.out.exists():
        for donor in _completed(out, job.out.name):
            if inherit_training(job.out, checked.experiment, checked.inputs, donor):
                return plan_job(None, {}, job.out, resume=True)
    return job


def _completed(out: Path, seed_folder: str) -> Iterator[RunFolder]:
    folders = map(RunFolder, sorted(out.glob(f"*/{seed_folder}")))
    return (one for one in folders if one.checkpoint.exists() and one.completed_summary())


def _folder_name(label: str) -> str:
    plain = label.replace(" ", ",")
    if re.fullmatch(r"[a-z0-9+=,.-]{1,120}", plain):
        return plain
    digest = hashlib.sha256(label.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9+=,.-]+', '_', plain.lower())[:100]}-{digest}"
