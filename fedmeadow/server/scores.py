"""The scores in summary.json. Global and personal ones are kept apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedmeadow.common.arrays import Array
from fedmeadow.common.metrics import GROUPS, frequency_groups, mean_of
from fedmeadow.strategies.evaluation import Evaluation


def global_scores(
    stages: Mapping[str, Evaluation], classes: Sequence[str], class_counts: Array
) -> dict[str, Any]:
    *_, last = stages.values()
    counts = [round(count) for count in class_counts]
    recalls, groups = last.test.recalls(), frequency_groups(counts)
    by_class = [
        {"name": name, "samples": counts[c], "group": groups[c], "accuracy": recalls.get(c)}
        for c, name in enumerate(classes)
    ]
    return {
        "accuracy": last.test.accuracy,
        "validation_accuracy": last.validation.accuracy,
        "validation_balanced_accuracy": mean_of(last.validation.recalls().values()),
        "stages": {name: stage.test.accuracy for name, stage in stages.items()},
        "groups": {
            group: mean_of(recall for c, recall in recalls.items() if groups[c] == group)
            for group in GROUPS
        },
        "classes": by_class,
    }


def client_scores(
    samples: Mapping[str, int], reported: Mapping[str, Mapping[str, float]]
) -> dict[str, Any]:
    """A client that could not be scored is left out of each mean, never counted as 0."""
    personal = ("personal_accuracy", "personal_validation_accuracy", "personal_accuracy_on_all")
    means = {key: mean_of(scores.get(key) for scores in reported.values()) for key in personal}
    clients = [
        {"name": name, "samples": count}
        | {key: reported.get(name, {}).get(key) for key in ("accuracy", "personal_accuracy")}
        for name, count in samples.items()
    ]
    return means | {"clients": clients}
