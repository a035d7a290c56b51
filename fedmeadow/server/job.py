"""Decides what is to run, and where, before any work starts."""

from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedmeadow.common.config import Experiment
from fedmeadow.common.config_file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.text import some
from fedmeadow.server.checkpoint import Checkpoint
from fedmeadow.server.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment

# Values that stand for "choose for me". A resumed run keeps what was chosen.
_OPEN_CHOICES = {
    "train.precision": "auto",
    "data.image-size": 0,
    "model.mean": [],
    "model.std": [],
}
# Settings that may change on resuming. The data is known by its content, not its place.
_FREE = (
    "train.device",
    "evaluate.every",
    "evaluate.last",
    "data.source",
    "distill.proxy",
    "faults.",
    "log.",
)


class Job(BaseModel, frozen=True):
    experiment: Experiment
    out: Path
    resume: bool

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.out)


def plan_job(
    file: Path | None, overrides: Mapping[str, Any], out: Path | None, resume: bool
) -> Job:
    if resume and out is None:
        raise InputError("To resume, name the run's folder with --out.")
    folder = RunFolder(choose_folder(out))
    if resume and folder.config.exists():
        experiment = _resumed(folder, file, overrides)
        return Job(experiment=experiment, out=folder.path, resume=True)
    if resume and file is None and not overrides:
        raise InputError(f"There is no run to resume in {folder.path}.")
    experiment = make_experiment(read_tables(file, overrides))
    folder.check_unused()
    return Job(experiment=experiment, out=folder.path, resume=False)


def load_checkpoint(job: Job) -> Checkpoint | None:
    """The checkpoint to go on from, if there is one. One that does not fit is refused."""
    path = job.folder.checkpoint
    if not (job.resume and path.exists()):
        return None
    try:
        checkpoint = Checkpoint.load(path)
    except InputError as error:
        raise InputError(f"{error} Restore it, or delete it to train from round 1.") from None
    _check_same(path, checkpoint.settings, job.experiment.to_flat())
    return checkpoint


def check_data(job: Job, checkpoint: Checkpoint | None, data_digest: str) -> None:
    if checkpoint and checkpoint.data_digest != data_digest:
        held = ["the sites"] if checkpoint.sites else job.experiment.data.sources
        sources = " or ".join(filter(None, [*held, job.experiment.distill.proxy]))
        raise InputError(
            f"The data in {sources} has changed since {job.folder.checkpoint} was written. "
            "Restore the data, or start a new run."
        )


def _resumed(folder: RunFolder, file: Path | None, overrides: Mapping[str, Any]) -> Experiment:
    stored = make_experiment(read_tables(folder.config, {})).to_flat()
    asked = make_experiment(read_tables(file or folder.config, overrides)).to_flat()
    kept = {key: stored[key] for key, value in _OPEN_CHOICES.items() if asked[key] == value}
    _check_same(folder.config, stored, asked | kept)
    if folder.completed_summary() and asked["data.source"] != stored["data.source"]:
        raise InputError(f"{folder.path} was completed on {stored['data.source']}, not this data.")
    return make_experiment(read_tables(None, asked | kept))


def _check_same(path: Path, stored: Mapping[str, object], asked: Mapping[str, object]) -> None:
    changes = [
        f"{key} was {stored[key]!r} and is now {asked[key]!r}"
        for key in stored
        if key in asked and not key.startswith(_FREE) and stored[key] != asked[key]
    ]
    if changes:
        raise InputError(
            f"The experiment differs from the one in {path}: {some(changes, separator='; ')}. "
            "Resume with the same settings, or start a new run."
        )


def choose_folder(out: Path | None) -> Path:
    if out is not None:
        return out.expanduser().resolve()
    stem = Path("runs").resolve() / f"{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (stem.with_name(f"{stem.name}-{n}") if n > 1 else stem for n in count(1))
    return next(path for path in candidates if not path.exists())
