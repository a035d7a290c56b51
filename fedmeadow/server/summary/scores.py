"""The scores in summary.json. Global and personal ones are kept apart."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.tasks.metrics import GROUPS, fairness, frequency_groups, mean_of
from fedmeadow.common.tasks.statistics.assessment import Assessment, describe, untested
from fedmeadow.common.tasks.statistics.decision import Decision
from fedmeadow.common.tasks.statistics.estimates import KEYS, RATES, Estimates
from fedmeadow.common.tasks.statistics.histograms import even_edges
from fedmeadow.common.tasks.statistics.site_scores import ALONE, GLOBAL, PERSONAL
from fedmeadow.strategies.release.delivery import ReleasedModel
from fedmeadow.strategies.rounds.evaluation import Evaluation

Reported = Mapping[str, Mapping[str, float]]  # by client
Assessed = Mapping[str, Mapping[str, Any]]

_OF_PROBABILITIES = ("auroc", "auprc", "ece", "brier")


def global_scores(
    released: ReleasedModel,
    assessments: Mapping[str, Assessment],
    classes: Sequence[str],
    class_counts: Array,
) -> dict[str, Any]:
    stages = released.stages
    last = released.evaluation
    decision = released.decision
    described = {split: describe(own, classes, decision) for split, own in assessments.items()}
    test = described.get("test") or describe(untested(len(classes)), classes, decision)
    counts = [
        round(count) for count in (class_counts[1::2] if decision.multi_label else class_counts)
    ]
    # Differential privacy withholds them.
    recalls = last.test.sensitivities
    known = any(counts)
    groups = frequency_groups(counts) if known else [None] * len(counts)
    by_class = [
        {"name": name, "samples": counts[c] if known else None}
        | {"group": groups[c], "accuracy": recalls.get(c)}
        | test["classes"][c]
        for c, name in enumerate(classes)
    ]
    return test | {
        "temperature": released.temperature,
        "validation": described.get("validation"),
        "accuracy": last.test.accuracy,
        "balanced_accuracy": last.test.balanced_accuracy,
        "validation_accuracy": last.validation.accuracy,
        "validation_balanced_accuracy": last.validation.balanced_accuracy,
        "stages": {name: stage.test.accuracy for name, stage in stages.items()},
        "validation_stages": {name: stage.validation.accuracy for name, stage in stages.items()},
        "balanced_stages": {name: stage.test.balanced_accuracy for name, stage in stages.items()},
        "validation_balanced_stages": {
            name: stage.validation.balanced_accuracy for name, stage in stages.items()
        },
        "groups": {
            group: mean_of(recall for c, recall in recalls.items() if groups[c] == group)
            for group in GROUPS
        },
        "classes": by_class,
    }


def client_scores(
    roster: Roster,
    reported: Reported,
    has_global: bool,
    assessed: Assessed,
    decision: Decision,
    has_sites: bool,
) -> dict[str, Any]:
    """A client that could not be scored is left out of each figure, never counted as 0."""
    personal = ("personal_accuracy", "personal_validation_accuracy", "personal_accuracy_on_all")
    means = {key: mean_of(scores.get(key) for scores in reported.values()) for key in personal}
    clients = [
        {"name": name, "samples": count, "domain": roster.homes.get(name)}
        | _own_scores(assessed.get(name, {}))
        | {k: reported.get(name, {}).get(k) for k in ("accuracy", "loss", "personal_accuracy")}
        for name, count in roster.samples.items()
    ]
    served = _served(reported, has_global).values()
    pooled = {
        key: _personal(assessed, split, roster.model.classes, decision)
        for key, split in (("personal", "test"), ("personal_validation", "validation"))
    }
    for key, scores in pooled.items():
        if has_sites and scores:  # over all examples, as the global model's accuracy is
            means[f"{key}_accuracy"] = scores["accuracy"]
    return means | pooled | {"clients": clients, "fairness": _fairness(served)}


def _own_scores(assessed: Mapping[str, Any]) -> dict[str, Any]:
    """The global model's stand in the client's entry itself, as they do in the summary."""
    return {**assessed.get(GLOBAL, {})} | {
        k: assessed[k] for k in (PERSONAL, ALONE) if k in assessed
    }


def _personal(
    assessed: Assessed, split: str, classes: Sequence[str], decision: Decision
) -> dict[str, Any] | None:
    """Each client's personal model on its own examples, with all their answers counted together."""
    positive = decision.positive
    several = decision.multi_label
    tested, predicted, found = np.zeros((3, len(classes) * (1 + several)), int).tolist()
    for true, said, count in (c for own in assessed.values() for c in own["confusion"][split]):
        tested[true] += count
        predicted[said] += count
        found[true] += count * (true == said)
    total = sum(tested)
    if not total:
        return None
    accuracy = sum(found) / total
    if several:
        total = total // len(classes)
        tested = tested[1::2]
        predicted = predicted[1::2]
        found = found[1::2]
    by_class: list[dict[str, Any]] = []
    for name, own, answered, right in zip(classes, tested, predicted, found, strict=True):
        cleared = total - own - answered + right
        shares = zip(
            (right, cleared) * 2, (own, total - own, answered, total - answered), strict=True
        )
        rates = dict(
            zip(RATES, (part / whole if whole else None for part, whole in shares), strict=True)
        )
        by_class.append(
            {"name": name, **rates, "tested": own, "predicted": answered, "found": right}
        )
    balanced = [[one[key] for key in RATES[: 1 + several]] for one in by_class]
    leading = [by_class[positive]] if positive is not None and len(classes) == 2 else by_class
    return {
        "accuracy": accuracy,
        "balanced_accuracy": mean_of(rate for own in balanced if None not in own for rate in own),
        **_of_probabilities(assessed if split == "test" else {}, len(classes), decision),
        **{key: mean_of(one[key] for one in leading) for key in RATES},
        "tested": total,
        "classes": by_class,
    }


def _of_probabilities(
    assessed: Assessed, classes: int, decision: Decision
) -> dict[str, float | None]:
    """Return the personal models' scores that need probabilities, over all sites' test examples."""
    by_site = [scores.get("pooled", {}) for _, scores in sorted(assessed.items())]
    if not by_site or not all(by_site):
        return dict.fromkeys(_OF_PROBABILITIES)
    counts = {name: np.sum([site[name] for site in by_site], axis=0) for name in by_site[0]}
    overall = Estimates(even_edges(classes), counts, decision).values[-1]
    values = {key: float(overall[KEYS.index(key)]) for key in _OF_PROBABILITIES}
    return {key: None if np.isnan(value) else value for key, value in values.items()}


def domain_scores(
    roster: Roster, last: Evaluation, reported: Reported, has_global: bool
) -> dict[str, Any]:
    if len(roster.domains) < 2:
        return {}
    test = last.test.by_domain()
    validation = last.validation.by_domain()
    if not has_global:
        served = _served(reported, has_global)
        for number, domain in enumerate(roster.domains):
            own = [served[name] for name in served if roster.homes.get(name) == domain]
            if own:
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
    return {name: (own[accuracy], own[loss]) for name, own in reported.items() if loss in own}


def _fairness(scored: Collection[tuple[float, float]]) -> dict[str, float | None] | None:
    return fairness([accuracy for accuracy, _ in scored], [loss for _, loss in scored])
