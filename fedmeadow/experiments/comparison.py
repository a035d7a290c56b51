"""Many runs on identical partitions: methods, times the values of varied keys, times seeds."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmeadow.common.config.file import read_tables, usual_spelling
from fedmeadow.common.config.settings import AUTO, Experiment
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.common.text import spell
from fedmeadow.experiments.holding_out import default_validation
from fedmeadow.experiments.shared_training import inherit_training, stored_provenance
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job, plan_job
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.provenance import Provenance, code_digests, weights_digest
from fedmeadow.server.store.run_folder import RunFolder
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
        return " ".join([self.method, *(f"{k}={spell(v)}" for k, v in self.varied.items())])


def plan_comparison(
    file: Path | None,
    overrides: Mapping[str, Any],
    methods: Sequence[str],
    seeds: int,
    vary: Mapping[str, Sequence[Any]],
    out: Path,
    real: bool = False,
) -> list[Row]:
    """Every run is checked before the first one starts."""
    vary = {usual_spelling(key): values for key, values in vary.items()}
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
    as_before = _stored_format(out)
    first = {**overrides, **{key: values[0] for key, values in vary.items()}}
    held_out = default_validation(as_before | read_tables(file, first), vary, out, real)
    rows: dict[str, Row] = {}
    used: set[str] = set()
    for method, *values in product(methods, *vary.values()):
        varied = dict(zip(vary, values, strict=True))
        settings = {**overrides, **held_out, **varied, "method": method}
        experiment = make_experiment(as_before | read_tables(file, settings))
        row = Row(experiment.method, {k: v for k, v in varied.items() if reads(experiment, k)})
        used |= row.varied.keys()
        if rows.setdefault(row.label, row) is row:
            row.folder = out / _folder_name(row.label)
            asked = range(experiment.seed, experiment.seed + seeds)
            earlier = (seed for seed, run in stored_runs(row.folder) if run.completed_summary())
            for seed in sorted({*asked, *earlier}):
                whole = experiment.changed(seed=seed).to_flat()
                folder = row.folder / f"seed-{seed}"
                row.jobs.append(plan_job(None, whole, folder, resume=True, may_extend=False))
    idle = sorted(vary.keys() - used)
    if idle:
        raise InputError(f"None of these methods reads '{idle[0]}', so varying it changes nothing.")
    return list(rows.values())


def _stored_format(out: Path) -> dict[str, Any]:
    """A comparison that goes on keeps the defaults with which it began."""
    for config in sorted(out.glob("*/seed-*/config.toml")):
        with suppress(InputError):  # a damaged run is named when its row is read
            version = read_tables(config, {}).get("format")
            if version in (1, 2):
                return {"format": version}
    return {}


def stored_runs(row_folder: Path) -> list[tuple[int, RunFolder]]:
    found = ((path.name.removeprefix("seed-"), path) for path in row_folder.glob("seed-*"))
    runs = {int(seed): RunFolder(path) for seed, path in found if seed.isdecimal()}
    return [(seed, runs[seed]) for seed in sorted(runs) if runs[seed].config.is_file()]


def run_comparison(
    rows: list[Row], out: Path, launch: Callable[[Job], None], report: Report, real: bool = False
) -> None:
    """Seed by seed, so that an early stop leaves every row with some result.

    Runs on `real` sites share no training, since a site keeps its state by run.
    """
    queue = [(row, job) for row in rows for job in row.jobs]
    queue.sort(key=lambda entry: entry[1].experiment.seed)
    if real and any(job.experiment.privacy.epsilon for _, job in queue):
        raise InputError(
            "With privacy.epsilon the sites send no scores, so a comparison would spend a budget "
            "on every run and rank nothing. Compare in a simulation, on data that is public."
        )
    checked = {job.out: (check_on_sites if real else check_current)(job) for _, job in queue}
    for number, (row, job) in enumerate(queue, start=1):
        title = f"{row.label}, seed {job.experiment.seed}"
        known = checked[job.out]
        try:
            if not (job.resume and job.folder.completed_summary()):
                report({"event": "note", "text": f"[{number}/{len(queue)}] {title}"})
                launch(_with_shared_training(job, known, out) if known else job)
            summary = job.folder.completed_summary()
            if summary:
                if known and job.experiment.method == AUTO:  # its choice may not read the proxy
                    known = check_current(plan_job(None, {}, job.out, resume=True))
                if known:
                    _refuse_changes(job, known.inputs)  # it may have been edited meanwhile
                row.runs[job.experiment.seed] = job.folder, summary
        except (InputError, RunError) as error:
            fail(row, f"{title}: {error}", report)


def fail(row: Row, reason: str, report: Report) -> None:
    row.failures.append(reason)
    report({"event": "note", "text": f"Failed: {reason}", "failure": True})


def check_current(job: Job) -> "Checked":
    """As `preflight`. It also refuses a stored run that today's data and code would not give."""
    from fedmeadow.launch.preflight import preflight

    checked = preflight(job)
    _refuse_changes(job, checked.inputs)
    return checked


def check_on_sites(job: Job) -> None:
    """Only the code is known here. `leave_out_other_data` compares the sites' data afterwards."""
    stored = stored_provenance(job.folder)
    if stored:
        if job.folder.checkpoint.exists() and not Checkpoint.load(job.folder.checkpoint).sites:
            raise InputError(f"{job.out} was simulated, and cannot be compared with real sites.")
        code = code_digests(job.experiment) | weights_digest(job.experiment)
        _refuse_changes(job, stored.model_copy(update={"code": code}))


def _refuse_changes(job: Job, now: Provenance) -> None:
    stored = stored_provenance(job.folder)
    changes = stored.changes(now) if stored else ()
    if changes:
        raise InputError(
            f"{job.out} cannot be compared with new runs, since {' and '.join(changes)} has "
            "changed. Choose another --out, or delete that run to train it again."
        )


def reads(experiment: Experiment, key: str) -> bool:
    # `[distill]` is always there, but has a proxy only if a method uses it.
    idle = key.startswith("distill.") and not experiment.distill.proxy
    return not idle and key in experiment.to_flat()


def _with_shared_training(job: Job, checked: "Checked", out: Path) -> Job:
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
