"""One model's scores in sentences: the one to read first, and what it would hide."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedmeadow.analysis.tables import Figure
from fedmeadow.common.tasks.classification.lead import MULTI_LABEL, TITLES
from fedmeadow.common.text import some

Scores = Mapping[str, Any]

_FEW_CASES = 10


def headline(scores: Scores, covered: str = "") -> Iterator[str]:
    """`covered` says whom the scores leave out."""
    key = scores["score"]
    lead = Figure.of(scores, key)
    if lead.value is None:
        return
    guess = Figure(key, scores["baseline"].get(key))
    if is_multi_label(scores):
        yield from _findings(scores, covered)
        return
    yield (
        f"The model's {TITLES[key]} on the test examples{covered} is {lead.in_words()}. Always "
        f"answering the largest class would get {guess.in_words()}."
    )
    for one in scores["classes"]:
        if one["name"] == scores["positive"] and one["tested"]:
            found, cleared, area = (
                Figure.of(one, k) for k in ("sensitivity", "specificity", "auroc")
            )
            named = f"of class {one['name']}" if one["name"][:1].isdigit() else one["name"]
            yield (
                f"It finds {one['found']:,} of {one['tested']:,} {named}, a sensitivity of "
                f"{found.in_words()}, at a specificity of {cleared.in_words()}. The AUROC for "
                f"that class is {area.in_words()}."
            )
    threshold = scores["threshold"]
    if threshold is not None:
        yield f"It answers {scores['positive']} from a probability of {threshold:.3g}."
    elif scores.get("balanced") and key != "accuracy":
        yield (
            "Its answers weigh all classes equally, and its probabilities fit the mix of classes "
            "in training."
        )
    if key != "accuracy":
        own, blind = (Figure("accuracy", one["accuracy"]) for one in (scores, scores["baseline"]))
        yield (
            f"Its accuracy, {own.in_words()}, says little with such unequal classes: the largest "
            f"class alone gets {blind.in_words()}."
        )


def is_multi_label(scores: Scores) -> bool:
    return scores.get("task") == MULTI_LABEL


def whose_scores(results: Iterable[Scores]) -> list[str]:
    """Return a sentence that names the positive class of results that have two classes."""
    named = {one["positive"] for one in results if one.get("positive") and len(one["classes"]) == 2}
    if len(named) > 1:
        return [
            "The positive class differs between the rows, so their sensitivity, specificity and "
            "average precision do not compare. Set evaluate.positive."
        ]
    return [
        f"Sensitivity, specificity and average precision are for the class {name}."
        for name in named
    ]


def has_own_tests(summary: Scores) -> bool:
    """Whether the clients are sites, whose personal scores are counted on their own examples."""
    return bool(summary.get("personal")) and summary["personal_accuracy_on_all"] is None


def _findings(scores: Scores, covered: str) -> Iterator[str]:
    scored = [one for one in scores["classes"] if one["auroc"] is not None]
    worst = min(scored, key=lambda one: one["auroc"])
    yield (
        f"The mean AUROC over {len(scored)} of {len(scores['classes'])} findings on the test "
        f"examples{covered} is {Figure.of(scores, 'auroc').in_words()}, where chance is 0.5. The "
        f"lowest is that of {worst['name']}, {Figure.of(worst, 'auroc').in_words()}."
    )
    yield (
        "It reports each finding from a threshold of its own."
        if "threshold" in worst
        else "It reports a finding from a probability of 0.5, which a rare one seldom reaches. "
        "evaluate.sensitivity sets a threshold for each."
    )


def score_warnings(scores: Scores, sites: Sequence[Scores]) -> Iterator[str]:
    tested = [one for one in scores["classes"] if one["tested"]]
    silent = [f"{one['name']} (0 of {one['tested']:,})" for one in tested if not one["predicted"]]
    if silent:
        yield f"The model never predicts {some(silent, 10)}."
    missed = [one["name"] for one in tested if one["predicted"] and not one["found"]]
    if missed:
        yield f"The model finds no example of {some(missed, 10)}."
    key = scores["score"]
    interval = scores["intervals"].get(key)
    guess = scores["baseline"].get(key)
    if interval and len(tested) > 1 and interval[0] <= guess:
        yield f"Its {TITLES[key]} is not clearly above that of always answering the largest class."
    few = [
        f"{site['name']} ({one['tested_groups']})"
        for site in sites
        for one in site.get("classes", ())
        if one["name"] == scores["positive"] and one["tested_groups"] < _FEW_CASES
    ]
    if few:
        yield (
            f"These sites have fewer than {_FEW_CASES} independent test cases of "
            f"{scores['positive']}, so their scores are rough: {some(few)}."
        )


def gain_keys(scores: Scores) -> tuple[str, str]:
    """Return the two scores by which a joint model is compared with a lone one.

    Answers compare only where both models aim them at the leading score. Otherwise one would win
    by its threshold alone, so only the ranks compare.
    """
    is_moved = scores.get("temperature") or scores["threshold"] is not None
    aims_at_lead = scores["score"] == "accuracy" or scores.get("balanced")
    if is_multi_label(scores) or is_moved or not aims_at_lead:
        return "auroc", "auprc"
    return scores["score"], "auroc"


def gains(scores: Scores, sites: Sequence[Scores]) -> Iterator[str]:
    """Whether joining paid, where the sites were also trained alone."""
    judged = [site for site in sites if "alone" in site]
    if not judged:
        return
    for key in gain_keys(scores):
        verdicts: dict[str, list[str]] = {"gain": [], "loss": [], "no clear difference": []}
        for site in judged:
            low, high = site.get("gain", site["personal"]["gain"])["intervals"][key] or (0, 0)
            verdict = "gain" if low > 0 else "loss" if high < 0 else "no clear difference"
            verdicts[verdict].append(site["name"])
        said = (f"{verdict} at {some(names)}" for verdict, names in verdicts.items() if names)
        yield f"Against training alone, by {TITLES[key]}: {'; '.join(said)}."
