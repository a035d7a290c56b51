"""The short runs behind `diagnose` and `rank`. They are ordinary runs, so any runtime will do."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import tomli_w

from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.common.config import Experiment, flatten, strictest
from fedmeadow.common.config_file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import choose_spec, library_of
from fedmeadow.common.storage import check_empty, write_text
from fedmeadow.server.job import Job, plan_job
from fedmeadow.strategies.experiment import make_experiment, make_settings

PROBE = "probe"
_VALIDATION = 0.1
_RANDOM = "random"

Summary = dict[str, Any]


def diagnose(
    tables: Mapping[str, Any], out: Path, run: Callable[[dict[str, Any]], Summary]
) -> dict[str, Any]:
    """`run` takes the probe's settings by dotted key."""
    experiment = make_settings(tables)
    check_empty(out, "A diagnosis", ignored=(PROBE,))
    careful = {k: v for k, v in strictest(tables.values()).items() if v != strictest([])[k]}
    methods = ["fedavg" if experiment.model.is_uniform else "heterofl", "diagnostics", "lda"]
    if _has_convolutions(experiment):
        methods.insert(1, "alignment")
    probe = _short(tables, experiment, min(max(experiment.rounds // 8, 2), 10))
    probe |= {"method": "+".join(methods), "alignment.snapshots": 2}
    summary = run(probe | flatten({"lda": careful}))

    from fedmeadow.analysis.diagnosis import diagnosis_report, make_diagnosis

    diagnosis = make_diagnosis(summary, experiment)
    ready = {"method": diagnosis["recommended"]} | {
        k: v for k, v in tables.items() if k != "method"
    }
    for name in {"ccvr", "lda"} & set(diagnosis["recommended"].split("+")) if careful else ():
        ready[name] = ready.get(name, {}) | careful
    write_text(out / "experiment.toml", tomli_w.dumps(ready))
    write_text(out / REPORT_FILE, diagnosis_report(diagnosis))
    write_text(out / "diagnosis.json", json.dumps(diagnosis, indent=2) + "\n")
    return diagnosis


def plan_ranking(
    tables: Mapping[str, Any], candidates: Sequence[str], rounds: int, out: Path
) -> list[tuple[str, Job]]:
    """Each candidate, and a random control for each architecture, with one optimiser."""
    if not candidates or rounds < 1:
        raise InputError("A ranking needs one or more candidates, and one or more rounds.")
    if out.is_file() or (out / "config.toml").exists():
        raise InputError(f"{out} is a file or a single run. A ranking needs its own folder.")
    arms: dict[str, Experiment] = {}
    for candidate in dict.fromkeys(candidates):
        start: dict[str, Any] = {"model.pretrained": candidate}
        if library_of(candidate):
            start = {"model.name": candidate, "model.pretrained": True}
        own = read_tables(None, flatten(tables) | start)
        # Frozen statistics would stop a random control from learning at all.
        own["train"] = {"freeze-norm": False, "lr": 0.01} | own.get("train", {})
        probe = _short(own, make_settings(own), rounds)
        probe |= {"method": "fedavg+alignment", "model.head": _RANDOM, "alignment.snapshots": 1}
        arms[candidate] = make_experiment(read_tables(None, probe))

    from fedmeadow.launch.preflight import preflight

    for asked in list(arms.values()):  # the control gets the same images, prepared alike
        arm = preflight(Job(experiment=asked, out=out, resume=False)).experiment
        control = arm.changed(model=arm.model.changed(pretrained=False))
        arms.setdefault(f"{_RANDOM} {family_of(arm)}", control)
    return [
        (name, plan_job(None, arm.to_flat(), out / f"{PROBE}-{number}", resume=True))
        for number, (name, arm) in enumerate(arms.items())
    ]


def family_of(experiment: Experiment) -> str:
    """The architecture, without the tag of its weights."""
    name = experiment.model.names[0]
    return name.partition(".")[0] if library_of(name) else name


def rank(probes: Sequence[tuple[str, Job, Summary]]) -> list[dict[str, Any]]:
    """Channels of different architectures do not compare, so each has its own ranks."""
    rows: list[dict[str, Any]] = [
        {"architecture": family_of(job.experiment), "rank": 0, "candidate": name}
        | {key: start[key] for key in ("misaligned", "agreement", "movement")}
        | {"validation_accuracy": summary["validation_accuracy"], "run": job.out.name}
        for name, job, summary in probes
        for start in summary["findings"]["alignment"]["rounds"][:1]
    ]
    rows.sort(key=lambda row: (row["architecture"], row["misaligned"], -row["agreement"]))
    for place, row in enumerate(rows):
        row["rank"] = sum(
            other["architecture"] == row["architecture"] for other in rows[: place + 1]
        )
    return rows


def _short(tables: Mapping[str, Any], experiment: Experiment, rounds: int) -> dict[str, Any]:
    return flatten(tables) | {
        "rounds": rounds,
        "data.validation": experiment.data.validation or _VALIDATION,
        "train.schedule": "constant",
        "evaluate.every": 0,
        "evaluate.last": 1,
    }


def _has_convolutions(experiment: Experiment) -> bool:
    """The data is not known yet, so a model that needs its true shape counts as having none."""
    from fedmeadow.common.models.build import build_model
    from fedmeadow.strategies.methods.alignment import convolutions

    for channels, size in product((3, 1), (224, 64, 32, 28)):
        try:
            return bool(
                convolutions(build_model(choose_spec(experiment, ["a", "b"], channels, size)))
            )
        except InputError:
            continue
    return False
