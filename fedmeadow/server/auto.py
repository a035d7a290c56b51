"""`method = "auto"`: the choice, from the counts that clients announce before round 1."""

from collections.abc import Callable

from fedmeadow.analysis.advice import advise
from fedmeadow.common.config.settings import AUTO, Experiment
from fedmeadow.common.data.kind_defaults import TEXT_ROUNDS
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.build import build_model
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.strategies.components.heads.class_statistics import large_upload
from fedmeadow.strategies.components.heterogeneity import describe_labels
from fedmeadow.strategies.experiment import decided


def decide(
    experiment: Experiment,
    roster: Roster,
    explain: Callable[[str], None],
    method_given: bool = True,
) -> Experiment:
    if roster.model.multi_label and (experiment.method == AUTO or not method_given):
        method = "fedavg" if experiment.model.is_uniform else "heterofl"
        explain(f"The method is {method}, since a refitted head assumes one label an example.")
        if roster.model.kind == "text" and not experiment.rounds:  # the default of a closed form
            experiment = experiment.changed(rounds=TEXT_ROUNDS)
        return decided(experiment, method, {})
    if experiment.method != AUTO:
        return experiment
    classes = len(roster.model.classes)
    census = {name: own.dense_train(classes) for name, own in roster.counts.items() if own.train}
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
