"""summary.json, for a run that ended in any way."""

import platform
from contextlib import suppress
from importlib.metadata import version

from fedmeadow import __version__
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.privacy.ledger import run_in
from fedmeadow.common.tasks.registry import DEFAULT_TASK, TASKS, presenter_of
from fedmeadow.common.tasks.summary import Privacy, Status, Summary
from fedmeadow.server.job import Job
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.privacy.server_budget import server_budget


def blank_summary(experiment: Experiment, task: str, status: Status, folder: RunFolder) -> Summary:
    """Return a summary in which each of the task's scores is None."""
    presenter = presenter_of(task)
    libraries = {name: version(name) for name in ("flwr", "torch", "numpy")}
    summary = Summary(
        status=status,
        task=task,
        method=experiment.method,
        rounds=experiment.rounds,
        privacy=_privacy(experiment, folder),
        versions={"fedmeadow": __version__, "python": platform.python_version(), **libraries},
        score=None,
        selected=None,
        classes=[],
        intervals=dict.fromkeys(presenter.scores),
    )
    basic = presenter.basic.key
    validated = [f"validation_{key}" for key in presenter.running]
    personal = [f"personal_{basic}", f"personal_validation_{basic}", f"personal_{basic}_on_all"]
    summary.update(dict.fromkeys([*presenter.scores, *validated, *personal]))
    return summary


def record_stop(job: Job, status: Status, error: str | None = None, task: str = "") -> None:
    """Say why a run ended early and how far it came, unless it has said so itself.

    `task` is the one that the data showed, if the run came so far.
    """
    folder = job.folder
    if not folder.config.exists() or folder.summary.exists():
        return
    task = task or job.experiment.data.task
    summary = blank_summary(job.experiment, task if task in TASKS else DEFAULT_TASK, status, folder)
    summary.error = error
    summary.rounds = 0
    log = None
    with suppress(InputError):
        checkpoint = Checkpoint.load(folder.checkpoint)
        summary.rounds = checkpoint.round
        summary.real_sites = checkpoint.sites is not None
        summary.cost = checkpoint.spent.cost if checkpoint.spent else None
        log = checkpoint.log
        if checkpoint.ledger:
            summary.disclose(checkpoint.ledger.notices())
    with suppress(InputError, OSError):  # a full disk must not hide why the run stopped
        folder.write_summary(summary, log)


def _privacy(experiment: Experiment, folder: RunFolder) -> Privacy:
    asked = experiment.privacy
    if not asked.epsilon:
        return Privacy(secure=asked.secure, epsilon=None, delta=None, unit=None)
    spent = asked.epsilon
    kept = folder.checkpoint.parent
    with suppress(InputError):  # a damaged ledger leaves the budget as the bound
        spent = server_budget(experiment, kept, run_in(kept)).epsilon()
    return Privacy(secure=asked.secure, epsilon=spent, delta=asked.delta, unit=asked.unit)
