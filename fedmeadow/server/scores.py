"""The scores in summary.json. Global and personal ones are kept apart."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from fedmeadow.common.arrays import Array
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.tasks.metrics import GROUPS, fairness, frequency_groups, mean_of
from fedmeadow.strategies.rounds.evaluation import Evaluation

Reported = Mapping[str, Mapping[str, float]]  # by client


def global_scores(
    stages: Mapping[str, Evaluation], classes: Sequence[str], class_counts: Array
) -> dict[str, Any]:
    *_, last = stages.values()
    counts = [round(count) for count in class_counts]
    recalls, groups = last.test.confusion.recalls(), frequency_groups(counts)
    specificities = last.test.confusion.specificities(len(classes))
    by_class = [
        {"name": name, "samples": counts[c], "group": groups[c], "accuracy": recalls.get(c)}
        | {"specificity": specificities[c]}
        for c, name in enumerate(classes)
    ]
    return {
        "accuracy": last.test.accuracy,
        "balanced_accuracy": mean_of(recalls.values()),
        "validation_accuracy": last.validation.accuracy,
        "validation_balanced_accuracy": mean_of(last.validation.confusion.recalls().values()),
        "stages": {name: stage.test.accuracy for name, stage in stages.items()},
        "validation_stages": {name: stage.validation.accuracy for name, stage in stages.items()},
        "groups": {
            group: mean_of(recall for c, recall in recalls.items() if groups[c] == group)
            for group in GROUPS
        },
        "classes": by_class,
    }


def client_scores(roster: Roster, reported: Reported, has_global: bool) -> dict[str, Any]:
    """A client that could not be scored is left out of each figure, never counted as 0."""
    personal = ("personal_accuracy", "personal_validation_accuracy", "personal_accuracy_on_all")
    means = {key: mean_of(scores.get(key) for scores in reported.values()) for key in personal}
    clients = [
        {"name": name, "samples": count, "domain": roster.homes.get(name)}
        | {k: reported.get(name, {}).get(k) for k in ("accuracy", "loss", "personal_accuracy")}
        for name, count in roster.samples.items()
    ]
    served = _served(reported, has_global).values()
    return means | {"clients": clients, "fairness": _fairness(served)}


def domain_scores(
    roster: Roster, last: Evaluation, reported: Reported, has_global: bool
) -> dict[str, Any]:
    if len(roster.domains) < 2:
        return {}
    test, validation = last.test.by_domain(), last.validation.by_domain()
    if not has_global:
        served = _served(reported, has_global)
        for number, domain in enumerate(roster.domains):
            if own := [served[name] for name in served if roster.homes.get(name) == domain]:
                test[number] = (fmean(a for a, _ in own), fmean(loss for _, loss in own))
    unscored = (None, None)
    return {
        "domains": [
            {
                "name": name,
                "accuracy": test.get(number, unscored)[0],
                "loss": test.get(number, unscored)[1],
                "validation_accuracy": validation.get(number, unscored)[0],
            }
            for number, name in enumerate(roster.domains)
        ],
        "domain_fairness": _fairness(test.values()),
        "validation_domain_fairness": _fairness(validation.values()),
    }


def _served(reported: Reported, has_global: bool) -> dict[str, tuple[float, float]]:
    """Each client's accuracy and loss with the global model or, if there is none, its own."""
    accuracy, loss = ("accuracy", "loss") if has_global else ("personal_accuracy", "personal_loss")
    return {name: (own[accuracy], own[loss]) for name, own in reported.items() if accuracy in own}


def _fairness(scored: Collection[tuple[float, float]]) -> dict[str, float | None] | None:
    return fairness([accuracy for accuracy, _ in scored], [loss for _, loss in scored])
