"""Which score to read first, what a model that learnt nothing gets, and who gets even less."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from fedmeadow.common.text import percent, some

UNEQUAL = 2.0  # the largest class over the smallest, from which accuracy misleads
GROUPS = ("many", "medium", "few")
Scores = Mapping[str, Any]


def lead_score(counts: Iterable[float]) -> str:
    """Return the score to read first. It is not AUROC, which a model can win and miss a class."""
    held = [count for count in counts if count]
    return "balanced_accuracy" if held and max(held) >= UNEQUAL * min(held) else "accuracy"


def baseline(counts: Sequence[float], positive: int | None) -> dict[str, float]:
    """Return the scores of always answering the largest of classes with these `counts`."""
    held = [count for count in counts if count]
    total = sum(counts)
    if not held:
        return {}
    rate = counts[positive] / total if positive is not None and len(counts) == 2 else 1 / len(held)
    scores = {"balanced_accuracy": 1 / len(held), "auroc": 0.5, "auprc": rate}
    return {"accuracy": max(held) / total} | (scores if len(held) > 1 else {})


def baseline_of_findings(positives: Sequence[float], examples: int) -> dict[str, float]:
    """Return the scores of always giving each finding's commoner answer."""
    if not examples:
        return {}
    rates = [count / examples for count in positives]
    mixed = [rate for rate in rates if 0 < rate < 1]
    scores = {"balanced_accuracy": 0.5, "auroc": 0.5, "auprc": fmean(mixed)} if mixed else {}
    return {"accuracy": fmean(max(rate, 1 - rate) for rate in rates)} | scores


def frequency_groups(counts: Sequence[int]) -> list[str]:
    """Return each class's group.

    The largest classes that reach 75 % of the examples are `many`, those that go on to 95 % are
    `medium`, and the rest are `few`.
    """
    groups = [""] * len(counts)
    before = 0
    total = sum(counts)
    for label in sorted(range(len(counts)), key=lambda label: -counts[label]):
        groups[label] = GROUPS[(100 * before >= 75 * total) + (100 * before >= 95 * total)]
        before += counts[label]
    return groups


def below_chance(overall: Scores, sites: Sequence[Scores], several_labels: bool) -> Iterator[str]:
    """Yield a caveat that names each site whose scores lie clearly below chance.

    Without such a site, it speaks of the `overall` scores, if they do.
    """
    evidence = {site["name"]: _evidence(site, several_labels) for site in sites}
    named = [f"{name} ({text})" for name, text in evidence.items() if text]
    if named:
        yield (
            f"The model is clearly worse than chance at {some(named, 10)}. The labels there may be "
            "reversed, or mean something else than at the other sites. Check them before you use "
            "this model or its scores."
        )
        return
    text = _evidence(overall, several_labels)
    if text:
        yield (
            f"The model is clearly worse than chance ({text}). The labels of the test examples may "
            "be reversed, or mean something else than in training."
        )


def _evidence(scores: Scores, several_labels: bool) -> str:
    """Return a score whose whole interval lies below chance, in words, or else nothing."""
    if "intervals" not in scores:  # the site kept its scores, or was not scored
        return ""
    if _lies_below(scores, "auroc", 0.5):
        return f"AUROC {scores['auroc']:.2f}"
    if several_labels:
        for finding in scores["classes"]:
            if _lies_below(finding, "auroc", 0.5):
                return f"AUROC {finding['auroc']:.2f} for {finding['name']}"
    # Where many classes have changed places, the ranks are at chance, but no answer is right.
    elif _lies_below(scores, "balanced_accuracy", 1 / len(scores["classes"])):
        return f"balanced accuracy {percent(scores['balanced_accuracy'], 1)}"
    return ""


def _lies_below(scores: Scores, key: str, chance: float) -> bool:
    interval = scores["intervals"].get(key)
    return interval is not None and bool(interval[1] < chance)
