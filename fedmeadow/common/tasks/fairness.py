"""How evenly a model serves its clients or domains."""

import math
from collections.abc import Collection, Iterable
from statistics import fmean, stdev


def mean_of(scores: Iterable[float | None]) -> float | None:
    """Return the mean of the scores that exist."""
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def fairness(scored: Collection[tuple[float, float]]) -> dict[str, float | None] | None:
    """Describe pairs of a basic score and a loss, each counting the same, if there are any."""
    count = len(scored)
    if not count:
        return None
    ranked = sorted(score for score, _ in scored)
    mean = fmean(ranked)
    tenth = math.ceil(count / 10)
    spread: dict[str, float | None] = {
        "mean": mean,
        "std": stdev(ranked) if count > 1 else 0.0,
        "min": ranked[0],
        "max_loss": max(loss for _, loss in scored),
        "gap": fmean(ranked[-tenth:]) - fmean(ranked[:tenth]),
    }
    if ranked[0] < 0:  # both indices divide something up, which a negative score cannot do
        return spread | {"gini": None, "jain": None}
    # In a sorted list, half the sum of all absolute differences is this weighted sum.
    differences = math.fsum((2 * rank - count + 1) * score for rank, score in enumerate(ranked))
    return spread | {
        "gini": differences / (count**2 * mean) if mean else 0.0,
        "jain": mean**2 / fmean(score**2 for score in ranked) if mean else 1.0,
    }
