"""Ranks pre-trained candidates by a short run of each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import ADAMW_LR, Experiment, flatten
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.settings import library_of
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.experiments.probes import PROBE, short_run
from fedmeadow.server.job import Job, plan_job
from fedmeadow.strategies.experiment import make_experiment, make_settings

_RANDOM = "random"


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
        lr = ADAMW_LR if own.get("train", {}).get("optimiser") == "adamw" else 0.01
        own["train"] = {"freeze-norm": False, "lr": lr} | own.get("train", {})
        settings = make_settings(own)
        if settings.model.tune == "head":
            raise InputError('A ranking measures how filters turn, so it needs model.tune = "all".')
        probe = short_run(own, settings, rounds)
        probe |= {"method": "fedavg+alignment", "model.head": _RANDOM, "alignment.snapshots": 1}
        arms[candidate] = make_experiment(read_tables(None, probe))

    from fedmeadow.launch.preflight import preflight

    for asked in list(arms.values()):  # the control gets the same images, prepared alike
        arm = preflight(Job(experiment=asked, out=out, resume=False)).experiment
        control = arm.changed(model=arm.model.changed(pretrained=False))
        arms.setdefault(f"{_RANDOM} {family_of(arm)}", control)
    return [
        (name, plan_job(None, arm.to_flat(), out / f"{PROBE}-{number}", True, may_extend=False))
        for number, (name, arm) in enumerate(arms.items())
    ]


def family_of(experiment: Experiment) -> str:
    """The architecture, without the tag of its weights."""
    name = experiment.model.names[0]
    return name.partition(".")[0] if library_of(name) else name


def rank(probes: Sequence[tuple[str, Job, Summary]]) -> list[dict[str, Any]]:
    """Channels of different architectures do not compare, so each has its own ranks."""
    rows: list[dict[str, Any]] = []
    for name, job, summary in probes:
        validated = f"validation_{presenter_of(summary.task).basic.key}"
        start = summary.findings["alignment"]["rounds"][0]
        rows.append(
            {
                "architecture": family_of(job.experiment),
                "rank": 0,
                "candidate": name,
                **{key: start[key] for key in ("misaligned", "agreement", "movement")},
                validated: summary.value(validated),
                "run": job.out.name,
                "task": summary.task,
            }
        )
    rows.sort(key=lambda row: (row["architecture"], row["misaligned"], -row["agreement"]))
    for place, row in enumerate(rows):
        row["rank"] = sum(
            other["architecture"] == row["architecture"] for other in rows[: place + 1]
        )
    return rows
