"""Which score to read first, and what a model that learnt nothing would get."""

from collections.abc import Iterable, Sequence

UNEQUAL = 2.0  # the largest class over the smallest, from which accuracy misleads
TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "auprc": "average precision",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "ece": "calibration error",
}


def lead_score(counts: Iterable[float]) -> str:
    """Not AUROC: a model can rank well, and yet never answer with the rare class."""
    held = [count for count in counts if count]
    return "balanced_accuracy" if held and max(held) >= UNEQUAL * min(held) else "accuracy"


def baseline(counts: Sequence[float], positive: int | None) -> dict[str, float]:
    """The scores of always answering the largest of the classes, which have these `counts`."""
    held, total = [count for count in counts if count], sum(counts)
    if not held:
        return {}
    rate = counts[positive] / total if positive is not None and len(counts) == 2 else 1 / len(held)
    scores = {"balanced_accuracy": 1 / len(held), "auroc": 0.5, "auprc": rate}
    return {"accuracy": max(held) / total} | (scores if len(held) > 1 else {})
