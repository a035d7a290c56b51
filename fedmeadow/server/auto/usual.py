"""The defaults of the data's task, and what `auto` runs where it has nothing to choose by."""

from collections.abc import Callable, Collection

from fedmeadow.common.config.settings import AUTO, CLOSED_FORM, PLAIN, Experiment
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.tasks.registry import DEFAULT_TASK
from fedmeadow.strategies.defaults import closed_form_method, task_choices
from fedmeadow.strategies.experiment import decided, for_task, plain_method
from fedmeadow.strategies.support import supports


def decide(
    experiment: Experiment,
    roster: Roster,
    explain: Callable[[str], None],
    unset: Collection[str] = (),
) -> Experiment:
    """Return the experiment that the clients run, now that the server knows their task.

    Args:
        experiment: As it was planned.
        roster: What the clients have announced.
        explain: Takes each sentence that tells the user of a choice.
        unset: The dotted keys that the user left to their defaults.
    """
    task = roster.model.task
    planned = experiment
    if task not in (DEFAULT_TASK, experiment.data.task):  # otherwise its defaults apply already
        experiment = for_task(experiment, task, unset)
    if experiment.method == AUTO:
        experiment = _with_usual_method(experiment, task)
    reason = "the other choices need one class an example"
    if supports(CLOSED_FORM, task):
        reason = "a privacy budget leaves auto no counts to go by, and covers no trial"
    if experiment.method != planned.method:
        explain(f"The method is {experiment.method}, since {reason}.")
    if experiment.model.head != planned.model.head:
        explain(f"Training starts from a {experiment.model.head} head, since {reason}.")
    return experiment


def _with_usual_method(experiment: Experiment, task: str) -> Experiment:
    if experiment.rounds:
        usual = str(task_choices(task)["method"])
        return decided(experiment, usual.replace(PLAIN, plain_method(experiment)), {})
    closed_form = decided(experiment, closed_form_method(experiment), {})
    if supports(closed_form.method, task):
        return closed_form
    return for_task(closed_form, task, ["method"])  # it brings back the rounds that are needed
