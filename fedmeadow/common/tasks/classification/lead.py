"""Which score to read first, and what a model that learnt nothing would get."""

from collections.abc import Iterable, Sequence
from statistics import fmean

UNEQUAL = 2.0  # the largest class over the smallest, from which accuracy misleads
GROUPS = ("many", "medium", "few")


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
