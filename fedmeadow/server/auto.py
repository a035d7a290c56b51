"""The choices that wait for the data: the defaults of its task, and `method = "auto"`."""

from collections.abc import Callable, Collection

from fedmeadow.analysis.advice import advise
from fedmeadow.common.config.settings import AUTO, CLOSED_FORM, PLAIN, Experiment
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.tasks.registry import DEFAULT_TASK
from fedmeadow.strategies.components.heads.class_statistics import large_upload
from fedmeadow.strategies.components.heterogeneity import describe_labels
from fedmeadow.strategies.defaults import task_choices
from fedmeadow.strategies.experiment import decided, for_task, plain_method
from fedmeadow.strategies.support import supports


def decide(
    experiment: Experiment,
    roster: Roster,
    explain: Callable[[str], None],
    unset: Collection[str] = (),
) -> Experiment:
    """Return the experiment that the clients run, now that the server knows their data.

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
        if supports(CLOSED_FORM, task):  # the advice goes by counts of classes, as that head does
            return _advised(experiment, roster, explain)
        usual = str(task_choices(task)["method"])
        experiment = decided(experiment, usual.replace(PLAIN, plain_method(experiment)), {})
    reason = "the other choices need one class an example"
    if experiment.method != planned.method:
        explain(f"The method is {experiment.method}, since {reason}.")
    if experiment.model.head != planned.model.head:
        explain(f"Training starts from a {experiment.model.head} head, since {reason}.")
    return experiment


def _advised(experiment: Experiment, roster: Roster, explain: Callable[[str], None]) -> Experiment:
    classes = len(roster.model.classes)
    census = {name: held.dense_train(classes) for name, held in roster.counts.items() if held.train}
    if not census:
        raise RunError("No client has any training examples.")
    upload = large_upload(classes, build_model(roster.model).head.get_parameter("weight").shape[1])
    apart = len(set(roster.homes.values())) > 1
    advice = advise(describe_labels(census), experiment, upload, experiment.auto.open, apart)
    explain(f"auto chose {advice.recommended}.")
    sources = "The clients hold different sources, which counts as domain shift."
    unseen = "Counts cannot show whether the clients' examples differ; `fedmeadow diagnose` can."
    for text in (*advice.problems, sources if apart else unseen, *advice.reasons):
        explain(f"auto: {text}")
    return decided(experiment, advice.recommended, advice.settings)
