"""The tasks by name. This is the only module that names one."""

from functools import lru_cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.targets import Targets

if TYPE_CHECKING:  # a task needs PyTorch, which checking the settings does not
    from fedmeadow.common.tasks.base import Task
    from fedmeadow.common.tasks.presenting import Presenter

DEFAULT_TASK = "single-label"
# For each task: its `Task`, and the `Targets` that read its labels without PyTorch.
TASKS = {
    DEFAULT_TASK: (
        "classification.single_label:SingleLabel",
        "classification.targets.classes:Classes",
    ),
    "multi-label": (
        "classification.multi_label:MultiLabel",
        "classification.targets.findings:Findings",
    ),
    "regression": ("regression.task:Regression", "regression.targets:Measurements"),
}


def task_type(name: str) -> type["Task"]:
    """Return the class of the task that `data.task`, a spec or a summary names."""
    return cast(type["Task"], resolve_name(f"{__package__}.{TASKS[name][0]}"))


def targets_type(name: str) -> type[Targets]:
    """Return the half of that task which reads a source's labels."""
    return cast(type[Targets], resolve_name(f"{__package__}.{TASKS[name][1]}"))


@lru_cache(16)
def make_task(name: str, classes: tuple[str, ...], units: tuple[float, float]) -> "Task":
    """Return the task of a model. Equal arguments give the same object."""
    return task_type(name)(classes, units)


@lru_cache(16)
def presenter_of(name: str) -> "Presenter":
    """Return what presents the scores of the task that a summary or another result names."""
    if name not in TASKS:
        raise InputError(f"This release does not know the task '{name}'. Upgrade FedMeadow.")
    task = task_type(name)
    return task.presenter_type(task.scores, task.running)
