"""What a run's scores would hide from a quick reader: about its models, and about its sites."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedmeadow.analysis.verdict import score_warnings
from fedmeadow.common.text import some
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.registry import make_parts

_FEW_EXAMPLES = 10


def first_caveats(summary: Mapping[str, Any], federation: FederationInfo) -> Iterator[str]:
    """Yield what the scores show to be wrong with the data. It is said before all else."""
    if federation.has_sites:
        yield from federation.task.scoring.caveats(summary, summary["clients"])


def run_warnings(summary: Mapping[str, Any], federation: FederationInfo) -> list[str]:
    experiment = federation.experiment
    warnings = list(score_warnings(summary, summary["clients"] if federation.has_sites else ()))
    warnings += [
        f"The updates of {one['name']} lay far from the others' in {one['far']} of {one['rounds']} "
        f"rounds, at {one['ratio']:.1f} times the usual distance. Its data may be wrong, different "
        "or much larger."
        for one in summary.get("outliers", ())
    ]
    asked = experiment.evaluate
    validation = summary["validation"]
    if asked.sensitivity and validation:
        served = (
            one for one in validation["classes"] if summary["positive"] in (one["name"], None)
        )
        own = min(served, key=lambda one: one["tested_groups"])
        cases = own["tested_groups"]
        if cases * (1 - asked.sensitivity) < 3:
            warnings.append(
                f"The threshold rests on {cases:,} validation cases of {own['name']}, so the "
                "sensitivity on new data may be well below the one that was asked for."
            )
    if asked.calibrate and not asked.sensitivity and summary["score"] != "accuracy":
        warnings.append(
            "A calibrated model seldom finds a rare class the likeliest. To find more of one, set "
            "evaluate.sensitivity."
        )
    if any(part.personalises for part in make_parts(experiment.method, experiment.options)):
        warnings += _personal_misses(summary)
        if asked.sensitivity:
            warnings.append("The personal models have no threshold. Only the global one has.")
        has_personal_files = True
    else:
        has_personal_files = federation.real
    masks = experiment.personal.masks(federation.has_sites) and not federation.spec.multi_label
    if federation.has_sites and has_personal_files and masks:
        warnings += _masked(federation)
    return warnings


def _personal_misses(summary: Mapping[str, Any]) -> Iterator[str]:
    """A personal model can gain accuracy by giving up on a rare class."""
    misses = []
    personal = summary["personal"]["classes"] if summary["personal"] else ()
    for own, shared in zip(personal, summary["classes"], strict=False):
        found = f"{own['found']:,} of {own['tested']:,} {own['name']}"
        if own["tested"] and not own["found"] and not shared["tested"]:
            misses.append(found)
        elif (
            own["tested"] == shared["tested"] >= _FEW_EXAMPLES
            and own["found"] < 0.8 * shared["found"]
        ):
            misses.append(f"{found} (the global model {shared['found']:,})")
    if misses:
        yield f"The personal models find only {some(misses)}."


def _masked(federation: FederationInfo) -> Iterator[str]:
    names = federation.spec.classes
    trained = federation.class_counts("train")
    hidden = []
    for site in sorted(federation.limits.keys() & federation.counts.keys()):
        held = federation.counts[site].train
        lacking = [name for c, name in enumerate(names) if trained[c] and c not in held]
        if lacking:
            hidden.append(f"{some(lacking)} at {site}")
    if hidden:
        yield (
            "A personal model never predicts a class that its site has not trained on: "
            f"{some(hidden, separator='; ')}. If such cases can come, leave personal.mask out."
        )
