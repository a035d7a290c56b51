"""summary.json, for a run that ended in any way."""

import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Literal

from fedmeadow import __version__
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.privacy.ledger import run_in
from fedmeadow.common.tasks.classification.estimates import KEYS
from fedmeadow.server.job import Job
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.ledger import Ledger
from fedmeadow.server.store.run_folder import SUMMARY_FORMAT, RunFolder
from fedmeadow.strategies.rounds.spending import Spending

Status = Literal["completed", "failed", "interrupted"]


def blank_summary(
    experiment: Experiment, status: Status, rounds: int, folder: RunFolder
) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("flwr", "torch", "numpy")}
    return {
        "format": SUMMARY_FORMAT.version,
        "status": status,
        "error": None,
        "caveats": [],
        "unscored": [],
        "undelivered": {},
        "method": experiment.method,
        "rounds": rounds,
        "privacy": privacy_record(experiment, folder),
        "warnings": [],
        "outliers": [],
        "score": None,
        **dict.fromkeys(KEYS),
        "intervals": dict.fromkeys(KEYS),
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
        "inputs": None,
        "versions": {"fedmeadow": __version__, "python": platform.python_version(), **libraries},
    }


def privacy_record(experiment: Experiment, folder: RunFolder) -> dict[str, Any]:
    """Without differential privacy its keys are None, since an epsilon of 0 would mean the most."""
    asked = experiment.privacy
    spent = experiment.privacy.epsilon
    kept = folder.checkpoint.parent
    with suppress(InputError):  # a damaged ledger leaves the budget as the bound
        spending = Spending.of(experiment, kept, run_in(kept))
        if spending:
            spent = spending.epsilon()
    budget = {"epsilon": spent, "delta": asked.delta, "unit": asked.unit}
    return {"secure": asked.secure} | (budget if asked.epsilon else dict.fromkeys(budget))


def record_stop(job: Job, status: Status, error: str | None = None) -> None:
    """Say why a run ended early and how far it came, unless it has said so itself."""
    folder = job.folder
    if not folder.config.exists() or folder.summary.exists():
        return
    rounds = 0
    ledger = Ledger()
    log = None
    with suppress(InputError):
        checkpoint = Checkpoint.load(folder.checkpoint)
        rounds = checkpoint.round
        ledger = checkpoint.ledger or ledger
        log = checkpoint.log
    summary = blank_summary(job.experiment, status, rounds, folder) | {"error": error}
    with suppress(InputError, OSError):  # a full disk must not hide why the run stopped
        folder.write_summary(summary | disclosures(ledger.caveats, ledger.notes), log)


def disclosures(caveats: Iterable[str], notes: Iterable[str]) -> dict[str, list[str]]:
    """The caveats also lead the notes, for programs that read only those."""
    first = list(dict.fromkeys(caveats))
    return {"caveats": first, "notes": list(dict.fromkeys([*first, *notes]))}
