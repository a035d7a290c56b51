"""The tasks by name. This is the only module that names one."""

from functools import lru_cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:  # a task needs PyTorch, which checking the settings does not
    from fedmeadow.common.tasks.base import Task

DEFAULT_TASK = "single-label"
TASKS = {
    DEFAULT_TASK: "classification.single_label:SingleLabel",
    "multi-label": "classification.multi_label:MultiLabel",
}


def task_type(name: str) -> type["Task"]:
    """Return the class of the task that `data.task`, a spec or a summary names."""
    return cast(type["Task"], resolve_name(f"{__package__}.{TASKS[name]}"))


@lru_cache(16)
def make_task(name: str, classes: tuple[str, ...], units: tuple[float, float]) -> "Task":
    """Return the task of a model. Equal arguments give the same object."""
    return task_type(name)(classes, units)
