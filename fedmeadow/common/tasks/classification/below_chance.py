"""Scores so far below chance that the labels, and not the model, are the likely cause."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedmeadow.common.text import percent, some

Scores = Mapping[str, Any]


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
