"""summary.json, for a run that ended in any way."""

import platform
from importlib.metadata import version
from typing import Any, Literal

from fedmeadow import __version__
from fedmeadow.common.config import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.server.checkpoint import Checkpoint
from fedmeadow.server.job import Job
from fedmeadow.server.run_folder import SUMMARY_FORMAT

Status = Literal["completed", "failed", "interrupted"]


def blank_summary(experiment: Experiment, status: Status, rounds: int) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("flwr", "torch", "numpy")}
    return {
        "format": SUMMARY_FORMAT.version,
        "status": status,
        "error": None,
        "method": experiment.method,
        "rounds": rounds,
        "accuracy": None,
        "balanced_accuracy": None,
        "validation_accuracy": None,
        "validation_balanced_accuracy": None,
        "stages": {},
        "validation_stages": {},
        "alternatives": {},
        "models": [],
        "groups": None,
        "classes": [],
        "personal_accuracy": None,
        "personal_validation_accuracy": None,
        "personal_accuracy_on_all": None,
        "fairness": None,
        "clients": [],
        "domains": [],
        "domain_fairness": None,
        "validation_domain_fairness": None,
        "findings": {},
        "notes": [],
        "versions": {"fedmeadow": __version__, "python": platform.python_version(), **libraries},
    }


def record_stop(job: Job, status: Status, error: str | None = None) -> None:
    """Say why a run ended early and how far it came, unless it has said so itself."""
    folder = job.folder
    if not folder.config.exists() or folder.summary.exists():
        return
    try:
        rounds = Checkpoint.load(folder.checkpoint).round
    except InputError:
        rounds = 0
    folder.write_summary(blank_summary(job.experiment, status, rounds) | {"error": error})
