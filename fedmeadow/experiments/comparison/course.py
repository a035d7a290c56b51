"""Many runs on identical partitions: methods, times the values of varied keys, times seeds."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from fedmeadow.analysis.ranking import is_tuning_key
from fedmeadow.common.config.data_table import BUILT_IN
from fedmeadow.common.config.file import read_tables, usual_spelling
from fedmeadow.common.config.settings import AUTO
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.privacy.modes import Need, require
from fedmeadow.experiments.comparison.results import check_rankable, write_comparison
from fedmeadow.experiments.comparison.rows import Row, settings_read, stored_runs
from fedmeadow.experiments.reuse import (
    check_current,
    check_on_sites,
    refuse_changes,
    with_shared_training,
)
from fedmeadow.experiments.runner import Runner, folder_of_runs
from fedmeadow.launch.engines import Launch
from fedmeadow.server.job import plan_job
from fedmeadow.strategies.experiment import make_experiment, make_settings
from fedmeadow.strategies.registry import split_method

MOST_RUNS = 10_000
_HELD_OUT = 0.15
_NO_SCORES_TO_COMPARE = (
    "With privacy.epsilon the sites send no scores, so a comparison would spend a budget on every "
    "run and rank nothing. Compare in a simulation, on data that is public."
)


def compare(
    runner: Runner,
    file: Path | None,
    overrides: Mapping[str, Any],
    methods: Sequence[str],
    seeds: int,
    vary: Mapping[str, Sequence[Any]],
    score: str | None,
    out: Path | None,
) -> list[dict[str, Any]]:
    """Do what `api.compare` describes."""
    folder = folder_of_runs(out, "A comparison")
    with runner.launching() as launch:
        rows = plan_comparison(file, overrides, methods, seeds, vary, folder, runner.sites.real)
        check_rankable(score, rows[0].jobs[0].experiment.data.task)
        _run_all(runner, launch, rows, folder)
    return write_comparison(folder, rows, runner.report, runner.sites.real, score)


def plan_comparison(
    file: Path | None,
    overrides: Mapping[str, Any],
    methods: Sequence[str],
    seeds: int,
    vary: Mapping[str, Sequence[Any]],
    out: Path,
    real: bool = False,
) -> list[Row]:
    """Return the rows with their jobs. The settings of every run are checked here."""
    vary = {usual_spelling(key): values for key, values in vary.items()}
    for key, flag in (("method", "--methods"), ("seed", "--seeds")):
        if key in vary:
            raise InputError(f"'{key}' cannot be varied. Use {flag}.")
    count = len(methods) * seeds * math.prod(map(len, vary.values()))
    if not 0 < count <= MOST_RUNS:
        raise InputError(f"This comparison has {count:,} runs. It must have 1 to {MOST_RUNS:,}.")
    for method in methods:  # before the first good one loads PyTorch
        split_method(method)
    # A comparison that goes on keeps the defaults with which it began.
    formats = (tables["format"] for tables in _stored_tables(out) if tables.get("format") in (1, 2))
    version = next(formats, None)
    as_before = {"format": version} if version else {}
    first = {**overrides, **{key: values[0] for key, values in vary.items()}}
    held_out = _default_validation(as_before | read_tables(file, first), vary, out, real)
    rows: dict[str, Row] = {}
    for method, *values in product(methods, *vary.values()):
        varied = dict(zip(vary, values, strict=True))
        settings = {**overrides, **held_out, **varied, "method": method}
        experiment = make_experiment(as_before | read_tables(file, settings))
        read = settings_read(experiment)
        row = Row(experiment.method, {key: varied[key] for key in varied if key in read})
        if row.label in rows:
            continue
        rows[row.label] = row
        row.folder = out / _folder_name(row.label)
        asked = range(experiment.seed, experiment.seed + seeds)
        earlier = [seed for seed, run in stored_runs(row.folder).items() if run.completed_summary()]
        for seed in sorted({*asked, *earlier}):
            whole = experiment.changed(seed=seed).to_flat()
            folder = row.folder / f"seed-{seed}"
            row.jobs.append(plan_job(None, whole, folder, resume=True, may_extend=False))
    idle = sorted(vary.keys() - {key for row in rows.values() for key in row.varied})
    if idle:
        raise InputError(f"None of these methods reads '{idle[0]}', so varying it changes nothing.")
    return list(rows.values())


def _run_all(runner: Runner, launch: Launch, rows: list[Row], out: Path) -> None:
    """Run seed by seed, so that an early stop leaves every row with some result.

    Runs on real sites share no training, since a site keeps its state by run.
    """
    real = runner.sites.real
    queue = [(row, job) for row in rows for job in row.jobs]
    queue.sort(key=lambda entry: entry[1].experiment.seed)
    if real:
        for _, job in queue:
            require(job.experiment.privacy, Need.EXACT_TOTALS, _NO_SCORES_TO_COMPARE)
    checked = {job.out: (check_on_sites if real else check_current)(job) for _, job in queue}
    for number, (row, job) in enumerate(queue, start=1):
        seed = job.experiment.seed
        known = checked[job.out]
        try:
            if not (job.resume and job.folder.completed_summary()):
                runner.note(f"[{number}/{len(queue)}] {row.label}, seed {seed}")
                launch(with_shared_training(job, known, out) if known else job)
            summary = job.folder.completed_summary()
            if not summary:
                continue
            if known and job.experiment.method == AUTO:  # its choice may not read the proxy
                known = check_current(plan_job(None, {}, job.out, resume=True))
            if known:
                refuse_changes(job, known.inputs)  # it may have been edited meanwhile
            row.runs[seed] = job.folder, summary
        except (InputError, RunError) as error:
            row.fail(seed, str(error), runner.report)


def _stored_tables(out: Path) -> Iterator[dict[str, Any]]:
    """Yield the settings of each run that the comparison's folder already holds."""
    for config in sorted(out.glob("*/seed-*/config.toml")):
        with suppress(InputError):  # a damaged run is named when its row is read
            yield read_tables(config, {})


def _default_validation(
    tables: Mapping[str, Any], varied: Iterable[str], out: Path, real: bool
) -> dict[str, float]:
    """Return the override that holds validation data out, or nothing where none is needed.

    `tables` are those of one of the comparison's runs. A comparison that goes on keeps the share
    with which it began, since its rows must all train on the same examples.
    """
    data = tables.get("data", {})
    if not isinstance(data, dict) or "validation" in data:
        return {}
    for stored in _stored_tables(out):
        with suppress(KeyError):
            return {"data.validation": stored["data"]["validation"]}
    if not any(map(is_tuning_key, varied)):
        return {}
    # A server cannot see whether every site has a validation split.
    if not real and "data.source" not in varied and _has_validation_split(tables):
        return {}
    return {"data.validation": _HELD_OUT}


def _has_validation_split(tables: Mapping[str, Any]) -> bool:
    experiment = make_settings(tables)
    if set(experiment.data.sources) <= set(BUILT_IN):  # none has one, and reading may download
        return False

    from fedmeadow.common.federation.pool import load_pool  # loads PyTorch

    return bool(len(load_pool(experiment).validation))


def _folder_name(label: str) -> str:
    plain = label.replace(" ", ",")
    if re.fullmatch(r"[a-z0-9+=,.-]{1,120}", plain):
        return plain
    digest = hashlib.sha256(label.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9+=,.-]+', '_', plain.lower())[:100]}-{digest}"
