"""`diagnose` and `rank`, which learn from short runs. A probe is an ordinary run."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import tomli_w

from fedmeadow.analysis.advice import advise
from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.analysis.reports.diagnosis import diagnosis_report, make_diagnosis
from fedmeadow.analysis.table_files import write_csv
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import ADAMW_LR, AUTO, Experiment, flatten
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.modalities.settings import library_of
from fedmeadow.common.models.spec import choose_spec
from fedmeadow.common.privacy.modes import Need, require
from fedmeadow.common.storage import check_empty, write_text
from fedmeadow.common.tasks.registry import DEFAULT_TASK, presenter_of
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.experiments.reuse import check_current
from fedmeadow.experiments.runner import Runner, complete, folder_of_runs
from fedmeadow.server.job import Job, choose_folder, plan_job
from fedmeadow.strategies.defaults import careful_options
from fedmeadow.strategies.experiment import (
    make_experiment,
    make_settings,
    plain_method,
    with_choice,
)

PROBE = "probe"
_RANDOM = "random"
_VALIDATION = 0.1


def diagnose(
    runner: Runner, file: Path | None, overrides: Mapping[str, Any], folder: Path | None
) -> dict[str, Any]:
    """Do what `api.diagnose` describes."""
    out = choose_folder(folder)
    tables = read_tables(file, overrides)
    experiment = make_settings(tables)
    require(
        experiment.privacy,
        Need.CLIENT_FIGURES,
        "diagnose reads each client's counts and updates, which [privacy] hides. Run it on data "
        "that is public, without that table.",
    )
    if experiment.data.task not in ("auto", DEFAULT_TASK):
        raise InputError(
            "diagnose measures how the clients' classes differ, with one class an example, and "
            f'data.task is "{experiment.data.task}". Compare methods with `fedmeadow compare`.'
        )
    check_empty(out, "A diagnosis", ignored=(PROBE,))
    methods = [plain_method(experiment), "diagnostics", "lda"]
    if experiment.model.tune == "all" and _has_convolutions(experiment):
        methods.insert(1, "alignment")
    probe = _short_run(tables, experiment, min(max(experiment.rounds // 8, 2), 10))
    probe |= {"method": "+".join(methods), "alignment.snapshots": 2}
    probe |= flatten({"lda": careful_options(tables)})
    auto = make_experiment(tables | {"method": AUTO})
    if runner.sites.superlink:  # the probe's folder is on that machine, in the default place
        stored = runner.run(None, probe, None, resume=False, tries=auto)
    else:
        stored = runner.run(None, probe, out / PROBE, resume=True, tries=auto)
    summary = Summary.model_validate(stored)

    if summary.auto is None:
        raise InputError(f"{out / PROBE} is a probe of an earlier release. Choose another --out.")
    measured = advise(summary.findings["diagnostics"], auto, large_upload=0)
    diagnosis = make_diagnosis(summary, summary.auto, measured)
    ready = with_choice(tables, diagnosis["recommended"], diagnosis["settings"])
    write_text(out / "experiment.toml", tomli_w.dumps(ready))
    write_text(out / REPORT_FILE, diagnosis_report(diagnosis))
    write_text(out / "diagnosis.json", json.dumps(diagnosis, indent=2) + "\n")
    runner.note(f"Wrote {out / REPORT_FILE}. Next: fedmeadow run {out / 'experiment.toml'}")
    return diagnosis


def rank(
    runner: Runner,
    file: Path | None,
    overrides: Mapping[str, Any],
    candidates: Sequence[str | Path],
    rounds: int,
    folder: Path | None,
) -> list[dict[str, Any]]:
    """Do what `api.rank` describes."""
    if not candidates or rounds < 1:
        raise InputError("A ranking needs one or more candidates, and one or more rounds.")
    out = folder_of_runs(folder, "A ranking")
    tables = read_tables(file, overrides)
    arms = {str(start): _candidate_probe(tables, str(start), rounds) for start in candidates}
    # Each architecture gets a random control, with the same images, prepared alike.
    for asked in list(arms.values()):
        arm = check_current(Job(experiment=asked, out=out, resume=False)).experiment
        control = arm.changed(model=arm.model.changed(pretrained=False))
        arms.setdefault(f"{_RANDOM} {_family_of(arm)}", control)
    jobs = {}
    for number, (name, arm) in enumerate(arms.items()):
        jobs[name] = plan_job(
            None, arm.to_flat(), out / f"{PROBE}-{number}", True, may_extend=False
        )
        check_current(jobs[name])
    with runner.launching() as launch:
        rows = [_ranked_row(name, job, complete(job, launch)) for name, job in jobs.items()]
    # Channels of different architectures do not compare, so each has its own ranks.
    rows.sort(key=lambda row: (row["architecture"], row["misaligned"], -row["agreement"]))
    ranked = Counter[str]()
    for row in rows:
        ranked[row["architecture"]] += 1
        row["rank"] = ranked[row["architecture"]]
    write_csv(out / "ranking.csv", rows)
    return rows


def _candidate_probe(tables: Mapping[str, Any], candidate: str, rounds: int) -> Experiment:
    """Return the short run that measures one pre-trained start."""
    start: dict[str, Any] = {"model.pretrained": candidate}
    if library_of(candidate):
        start = {"model.name": candidate, "model.pretrained": True}
    started = read_tables(None, flatten(tables) | start)
    train = started.get("train", {})
    lr = ADAMW_LR if train.get("optimiser") == "adamw" else 0.01
    # Frozen statistics would stop a random control from learning at all.
    started["train"] = {"freeze-norm": False, "lr": lr} | train
    settings = make_settings(started)
    if settings.model.tune == "head":
        raise InputError('A ranking measures how filters turn, so it needs model.tune = "all".')
    probe = _short_run(started, settings, rounds)
    probe |= {"method": "fedavg+alignment", "model.head": _RANDOM, "alignment.snapshots": 1}
    return make_experiment(read_tables(None, probe))


def _ranked_row(candidate: str, job: Job, summary: Summary) -> dict[str, Any]:
    validated = f"validation_{presenter_of(summary.task).basic.key}"
    start = summary.findings["alignment"]["rounds"][0]
    return {
        "architecture": _family_of(job.experiment),
        "rank": 0,
        "candidate": candidate,
        **{key: start[key] for key in ("misaligned", "agreement", "movement")},
        validated: summary.value(validated),
        "run": job.out.name,
        "task": summary.task,
    }


def _family_of(experiment: Experiment) -> str:
    """Return the architecture, without the tag of its weights."""
    name = experiment.model.names[0]
    return name.partition(".")[0] if library_of(name) else name


def _short_run(tables: Mapping[str, Any], experiment: Experiment, rounds: int) -> dict[str, Any]:
    """Return the settings of a probe, by dotted key."""
    return flatten(tables) | {
        "rounds": rounds,
        "data.validation": experiment.data.validation or _VALIDATION,
        "train.schedule": "constant",
        "evaluate.every": 0,
        "evaluate.last": 1,
        # A probe releases nothing, so it is not finished as the experiment's model will be.
        "evaluate.calibrate": False,
        "evaluate.sensitivity": 0.0,
        "evaluate.select": "last",
        "evaluate.alone": False,
        "evaluate.sealed": experiment.evaluate.sealed and "always",
    }


def _has_convolutions(experiment: Experiment) -> bool:
    """The data is not known yet, so a model that needs its true shape counts as having none."""
    from fedmeadow.common.models.build import build_model
    from fedmeadow.strategies.algorithms.alignment import convolutions

    modality = modality_named(experiment.data.kind)
    if modality.name != "images":
        return False
    for channels, size in product((3, 1), (224, 64, 32, 28)):
        form = modality.report_type(native_size=size, channels=channels)
        try:
            spec = choose_spec(experiment, ["a", "b"], modality.name, {"guess": form})
            return bool(convolutions(build_model(spec)))
        except InputError:
            continue
    return False
