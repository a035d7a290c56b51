"""Which task a source is read for: the one that the user's keys ask for, or its labels show."""

from collections import defaultdict
from collections.abc import Mapping

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.labels import Form, Labels
from fedmeadow.common.tasks.registry import DEFAULT_TASK, TASKS, targets_type
from fedmeadow.common.tasks.targets import Targets
from fedmeadow.common.text import some


def asked_task(data: Data) -> str:
    """Return the task that the keys of `[data]` choose, or nothing if they leave it open."""
    if data.task != "auto":
        return data.task
    return next((task for task in TASKS if targets_type(task).is_asked_for(data)), "")


def asked_targets(data: Data) -> type[Targets]:
    """Return the reading half of the task that the keys choose, or else of the default one."""
    return targets_type(asked_task(data) or DEFAULT_TASK)


def read_targets(labels: Labels, data: Data, notices: Notices) -> Targets:
    """Return the labels as the targets of the task that is asked for, or that they show."""
    labels = labels.with_marks_as_lists()
    shown = (task for task in TASKS if targets_type(task).is_shown_by(labels, data))
    kind = targets_type(asked_task(data) or next(shown, DEFAULT_TASK))
    if labels.form is Form.CLASSES and not kind.has_classes:
        raise InputError(
            f'The labels of {labels.origin} are classes, and data.task = "{kind.task}" needs '
            f"{kind.described} for each example. Put those in a column of a table that names the "
            "images, and set data.label-column to it."
        )
    return kind.read(labels, data, notices)


def agree_on_task(tasks: Mapping[str, str]) -> type[Targets]:
    """Return the reading half of the one task that all sources or sites have."""
    holders = defaultdict(list)
    for holder, task in tasks.items():
        holders[task].append(holder)
    # The default task comes last, since its labels can be read for another.
    first, *others = (targets_type(task) for task in reversed(TASKS) if task in holders)
    if others:
        raise InputError(
            f"The examples of {some(holders[first.task])} have {first.described}, and those of "
            f"{some(holders[others[0].task])} {others[0].described}. To read them all alike, set "
            f'data.task = "{first.task}".'
        )
    return first
