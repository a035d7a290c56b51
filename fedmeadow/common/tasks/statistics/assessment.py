"""All scores of one model on one set of examples, whether one client holds them or many."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, nest
from fedmeadow.common.tasks.statistics import histograms
from fedmeadow.common.tasks.statistics.counts import Outputs
from fedmeadow.common.tasks.statistics.decision import Decision
from fedmeadow.common.tasks.statistics.estimates import (
    ACCURACY,
    AUROC,
    KEYS,
    LARGEST,
    Estimates,
    group_squares,
)
from fedmeadow.common.tasks.statistics.intervals import student, with_intervals
from fedmeadow.common.tasks.statistics.lead import (
    MULTI_LABEL,
    baseline,
    baseline_of_findings,
    lead_score,
)
from fedmeadow.common.tasks.statistics.questions import COUNT, SPREAD, Ask, ask_here

_MOST_CURVES = 7
_HERE = "test"


@dataclass(frozen=True)
class Assessment:
    table: Array  # by class and then overall, for each of `KEYS`: the score, its low and its high
    # By class and then overall: examples, answers, right answers, groups, summed probabilities.
    totals: Array
    curves: dict[int, dict[str, Any]] = field(default_factory=dict)  # by class; a site sends none

    def to_arrays(self) -> Arrays:
        return {"table": self.table, "totals": self.totals}

    @classmethod
    def from_arrays(cls, arrays: Arrays, tested: Array | None, classes: int) -> Self:
        """Raises ValueError for scores that cannot be, or that are not of `tested` examples."""
        table, totals = (np.array(arrays[name], np.float64) for name in ("table", "totals"))
        if (table.shape, totals.shape) != ((classes + 1, len(KEYS), 3), (classes + 1, 5)):
            raise ValueError("its scores have the wrong shape")
        unknown = np.isnan(table)
        if (
            ((table < 0) | (table > LARGEST[:, None])).any()
            or (unknown.any(2) != unknown.all(2)).any()
            or not ((totals >= 0) & (totals <= totals[-1, 0] + 1e-6) & (totals < 2**40)).all()
            or (tested is not None and not np.array_equal(totals[:-1, 0], tested))
        ):
            raise ValueError("its scores are impossible")
        return cls(table, totals)

    def describe(self, classes: Sequence[str], positive: int | None) -> dict[str, Any]:
        """As plain JSON. An undefined score is None, and `undefined` says why."""
        headline = positive if len(classes) == 2 else None
        by_class = [
            {"name": name, **self._row(label, label, name, KEYS[AUROC:])}
            | dict(zip(("predicted", "found"), map(int, self.totals[label, 1:3]), strict=True))
            | {"mean_probability": self.totals[label, 4].item() / max(self._total, 1)}
            for label, name in enumerate(classes)
        ]
        named = "" if headline is None else classes[headline]
        return self._row(-1, headline, named, KEYS) | {"classes": by_class}

    @property
    def _total(self) -> int:
        return int(self.totals[-1, 0])

    def _row(self, row: int, label: int | None, name: str, keys: Sequence[str]) -> dict[str, Any]:
        scores = {key: self.table[row, KEYS.index(key)].tolist() for key in keys}
        known = {key: own for key, own in scores.items() if not np.isnan(own[0])}
        return {key: known[key][0] if key in known else None for key in keys} | {
            "intervals": {key: known[key][1:] if key in known else None for key in keys},
            "undefined": {key: self._why(key, label, name) for key in keys if key not in known},
            "tested": int(self.totals[row, 0]),
            "tested_groups": int(self.totals[row, 3]),
        }

    def _why(self, key: str, label: int | None, name: str) -> str:
        if not self._total:
            return "there are no examples"
        if key == "ppv":
            return f"the model never predicts {name or 'a finding'}"
        if key == "npv":
            return f"the model always predicts {name or 'every finding'}"
        if label is None:
            return "all examples are of one class"
        return f"{'every' if self.totals[label, 0] else 'no'} example is of {name}"


def describe(assessment: Assessment, classes: Sequence[str], decision: Decision) -> dict[str, Any]:
    """With what a reader needs beside the scores. summary.json and `evaluate` share these keys."""
    tested = assessment.totals[:-1, 0].tolist()
    positive = decision.positive
    described = assessment.describe(classes, positive)
    if decision.multi_label:
        for finding, threshold in zip(described["classes"], decision.thresholds, strict=False):
            finding["threshold"] = threshold
        blind = baseline_of_findings(tested, described["tested"])
        own = {"task": MULTI_LABEL, "score": "auroc", "baseline": blind}
        return described | own | {"positive": None, "threshold": None, "balanced": False}
    return described | {
        "score": lead_score(tested),
        "baseline": baseline(tested, positive),
        "positive": None if positive is None else classes[positive],
        "threshold": decision.threshold,
        "balanced": decision.is_balanced,
    }


def estimate(
    ask: Ask, splits: Iterable[str], classes: int, decision: Decision
) -> dict[str, Estimates]:
    """The scores without their intervals. It asks again while the bins are too coarse."""
    found: dict[str, Estimates] = {}
    edges = {split: histograms.first_edges(classes) for split in splits}
    for _ in range(histograms.PASSES):
        if not edges:
            break
        counts = ask(COUNT, {split: {"edges": own} for split, own in edges.items()})
        found |= {split: Estimates(own, counts[split], decision) for split, own in edges.items()}
        finer = {k: histograms.refined(own, counts[k]["histograms"]) for k, own in edges.items()}
        edges = {split: own for split, own in finer.items() if own is not None}
    return found


def assess_splits(
    ask: Ask, splits: Iterable[str], classes: int, decision: Decision
) -> dict[str, Assessment]:
    """Each of the `splits` must have examples."""
    found = estimate(ask, splits, classes, decision)
    given = {k: {"edges": own.edges} | nest("counts/", own.counts) for k, own in found.items()}
    spreads = ask(SPREAD, given) if given else {}
    return {split: _assessment(own, spreads[split]) for split, own in found.items()}


def assess_here(outputs: Outputs) -> Assessment:
    if not len(outputs.labels):
        return untested(outputs.classes)
    ask = ask_here({_HERE: outputs})
    return assess_splits(ask, [_HERE], outputs.classes, outputs.decision)[_HERE]


def untested(classes: int) -> Assessment:
    return Assessment(np.full((classes + 1, len(KEYS), 3), np.nan), np.zeros((classes + 1, 5)))


def gain(outputs: Outputs, baseline: Outputs) -> Array:
    """For each of `KEYS`: by how much one model beats another on the same examples, low, high."""
    if not len(outputs.labels):
        return np.full((len(KEYS), 3), np.nan)
    values = []
    influences = []
    for own in (outputs, baseline):
        found = estimate(ask_here({_HERE: own}), [_HERE], own.classes, own.decision)[_HERE]
        values.append(found.values[-1])
        for influence in found.influences(own):  # noqa: B007  (the last row is the overall one)
            pass
        influences.append(influence)
    groups = np.unique(outputs.groups, return_inverse=True)[1]
    variances = np.array([group_squares(own, groups) for own in (influences[0] - influences[1]).T])
    held = () if outputs.decision.multi_label else np.unique(outputs.labels)
    behind = [len(set(groups[outputs.has(label)])) for label in held]
    # With two classes, nearly all of the noise is the rarer one's.
    freedom = max((min(behind) if len(behind) == 2 else groups.max() + 1) - 1, 1)
    reach = student(freedom) * np.sqrt(variances * (freedom + 1) / freedom)
    table = (values[0] - values[1])[:, None] + reach[:, None] * [0, -1, 1]
    return np.asarray(table.clip(-LARGEST[:, None], LARGEST[:, None]))


def describe_gain(table: Array) -> dict[str, Any]:
    if table.shape != (len(KEYS), 3) or (np.abs(table) > LARGEST[:, None]).any():
        raise ValueError("its gain over training alone is impossible")
    rows = {k: None if np.isnan(own).any() else own.tolist() for k, own in zip(KEYS, table)}  # noqa: B905
    intervals = {key: own and own[1:] for key, own in rows.items()}
    return {key: own and own[0] for key, own in rows.items()} | {"intervals": intervals}


def _assessment(estimates: Estimates, spread: Arrays) -> Assessment:
    counts = estimates.counts
    tested = estimates.tested
    chances = counts["reliability"][:-1, 1].sum(1)
    by_class = np.stack([tested, *counts["answers"], spread["groups"][:-1, 0], chances], 1)
    totals = np.concatenate([by_class, by_class.sum(0, keepdims=True)])
    totals[-1, :3] = (
        estimates.total,
        estimates.total,
        round(estimates.total * estimates.values[-1, ACCURACY]),
    )
    totals[-1, 3:] = spread["groups"][-1, 0], estimates.total
    drawn = [
        c for c in np.argsort(tested, kind="stable").tolist() if 0 < tested[c] < estimates.total
    ]
    drawn.sort(key=lambda label: label != estimates.decision.positive)
    curves = {
        label: histograms.curves(counts["histograms"][label])
        | {"reliability": _reliability(counts["reliability"][label])}
        for label in drawn[
            : 1 if estimates.classes == 2 and not estimates.decision.multi_label else _MOST_CURVES
        ]
    }
    return Assessment(with_intervals(estimates, spread), totals, curves)


def _reliability(sums: Array) -> list[list[float]]:
    """For each bin that has examples: their mean probability, their true rate, and their number."""
    examples, chances, outcomes = sums[:, sums[0] > 0]
    points: list[list[float]] = (
        np.stack([chances / examples, outcomes / examples, examples], 1).round(4).tolist()
    )
    return points
