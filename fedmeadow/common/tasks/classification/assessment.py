"""All scores of one model of classes, whether one client holds the examples or many."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, nest
from fedmeadow.common.tasks.classification import histograms
from fedmeadow.common.tasks.classification.counts import COUNT, ClassOutputs
from fedmeadow.common.tasks.classification.estimates import (
    ACCURACY,
    AUROC,
    KEYS,
    LARGEST,
    Estimates,
    group_squares,
)
from fedmeadow.common.tasks.classification.intervals import with_intervals
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import (
    Ask,
    Assessment,
    Described,
    student,
    with_their_intervals,
)

SPREAD = "spread"  # the question for the variances
_MOST_CURVES = 7


@dataclass(frozen=True)
class ClassAssessment(Assessment):
    """Its tables have a row a class, and a last row for all classes together."""

    classes: Sequence[str]
    table: Array  # for each of `KEYS`: the score, its low and its high
    totals: Array  # the examples, answers, right answers, groups, and summed probabilities
    points: dict[int, dict[str, Any]] = field(default_factory=dict)  # a site sends no curves

    def to_arrays(self) -> Arrays:
        return {"table": self.table, "totals": self.totals}

    @classmethod
    def from_arrays(cls, classes: Sequence[str], arrays: Arrays, tested: Array | None) -> Self:
        """Raise ValueError for scores that cannot be, or that are not of `tested` examples."""
        table = np.array(arrays["table"], np.float64)
        totals = np.array(arrays["totals"], np.float64)
        rows = len(classes) + 1
        if (table.shape, totals.shape) != ((rows, len(KEYS), 3), (rows, 5)):
            raise ValueError("its scores have the wrong shape")
        unknown = np.isnan(table)
        if (
            ((table < 0) | (table > LARGEST[:, None])).any()
            or (unknown.any(2) != unknown.all(2)).any()
            or not ((totals >= 0) & (totals <= totals[-1, 0] + 1e-6) & (totals < 2**40)).all()
            or (tested is not None and not np.array_equal(totals[:-1, 0], tested))
        ):
            raise ValueError("its scores are impossible")
        return cls(classes, table, totals)

    def describe(self, decision: Decision) -> Described:
        by_class = [
            {"name": name}
            | self._row(label, label, first=AUROC)
            | dict(zip(("predicted", "found"), map(int, self.totals[label, 1:3]), strict=True))
            | {"mean_probability": self.totals[label, 4].item() / max(self._total, 1)}
            for label, name in enumerate(self.classes)
        ]
        headline = decision.positive if len(self.classes) == 2 else None
        return self._row(-1, headline, first=0) | {"classes": by_class}

    def curves(self) -> dict[str, Any]:
        return {self.classes[label]: points for label, points in self.points.items()}

    @property
    def _total(self) -> int:
        return int(self.totals[-1, 0])

    def _row(self, row: int, label: int | None, first: int) -> Described:
        scores = with_their_intervals(KEYS[first:], self.table[row, first:])
        return scores | {
            "undefined": {k: self._why(k, label) for k in KEYS[first:] if scores[k] is None},
            "tested": int(self.totals[row, 0]),
            "tested_groups": int(self.totals[row, 3]),
        }

    def _why(self, key: str, label: int | None) -> str:
        name = "" if label is None else self.classes[label]
        if not self._total:
            return "there are no examples"
        if key == "ppv":
            return f"the model never predicts {name or 'a finding'}"
        if key == "npv":
            return f"the model always predicts {name or 'every finding'}"
        if label is None:
            return "all examples are of one class"
        return f"{'every' if self.totals[label, 0] else 'no'} example is of {name}"


def estimate(
    ask: Ask, splits: Iterable[str], classes: int, decision: Decision
) -> dict[str, Estimates]:
    """Return the scores without their intervals. It asks again while the bins are too coarse."""
    found = {}
    unsure = {split: histograms.first_edges(classes) for split in splits}
    for _ in range(histograms.PASSES):
        if not unsure:
            break
        counts = ask(COUNT, {split: {"edges": edges} for split, edges in unsure.items()})
        for split, edges in [*unsure.items()]:
            found[split] = Estimates(edges, counts[split], decision)
            finer = histograms.refined(edges, counts[split]["histograms"])
            if finer is None:
                del unsure[split]
            else:
                unsure[split] = finer
    return found


def assess_splits(
    ask: Ask, splits: Iterable[str], classes: Sequence[str], decision: Decision
) -> dict[str, ClassAssessment]:
    """Return the scores with their intervals, which take one more question."""
    found = estimate(ask, splits, len(classes), decision)
    given = {
        split: {"edges": estimates.edges} | nest("counts/", estimates.counts)
        for split, estimates in found.items()
    }
    spreads = ask(SPREAD, given) if given else {}
    return {split: _assessment(classes, found[split], spreads[split]) for split in found}


def gain(pair: Sequence[ClassOutputs], asks: Sequence[Ask]) -> Array:
    """Return by how much the first of two models beats the second, with a paired interval."""
    values = []
    influences: list[Array] = []
    for outputs, ask in zip(pair, asks, strict=True):
        found = estimate(ask, ["test"], outputs.classes, outputs.decision)["test"]
        values.append(found.values[-1])
        influences += deque(found.influences(outputs), maxlen=1)  # the last is the overall one
    groups = np.unique(outputs.groups, return_inverse=True)[1]
    differences = influences[0] - influences[1]
    variances = np.array([group_squares(column, groups) for column in differences.T])
    held = () if outputs.decision.multi_label else np.unique(outputs.labels)
    behind = [len(set(groups[outputs.has(label)])) for label in held]
    # With two classes, nearly all of the noise is the rarer one's.
    freedom = max((min(behind) if len(behind) == 2 else groups.max() + 1) - 1, 1)
    reach = student(freedom) * np.sqrt(variances * (freedom + 1) / freedom)
    table = (values[0] - values[1])[:, None] + reach[:, None] * [0, -1, 1]
    return np.asarray(table.clip(-LARGEST[:, None], LARGEST[:, None]))


def _assessment(classes: Sequence[str], estimates: Estimates, spread: Arrays) -> ClassAssessment:
    counts = estimates.counts
    tested = estimates.tested
    total = estimates.total
    groups = spread["groups"][:, 0]
    chances = counts["reliability"][:-1, 1].sum(1)
    by_class = np.stack([tested, *counts["answers"], groups[:-1], chances], 1)
    overall = [total, total, round(total * estimates.values[-1, ACCURACY]), groups[-1], total]
    drawn = [c for c in np.argsort(tested, kind="stable").tolist() if 0 < tested[c] < total]
    drawn.sort(key=lambda label: label != estimates.decision.positive)
    is_binary = len(classes) == 2 and not estimates.decision.multi_label
    points = {
        label: histograms.curves(counts["histograms"][label])
        | {"reliability": _reliability(counts["reliability"][label])}
        for label in drawn[: 1 if is_binary else _MOST_CURVES]
    }
    table = with_intervals(estimates, spread)
    return ClassAssessment(classes, table, np.vstack([by_class, overall]), points)


def _reliability(sums: Array) -> list[list[float]]:
    """Return the mean probability, the true rate and the examples of each bin that has any."""
    examples, chances, outcomes = sums[:, sums[0] > 0]
    points = np.stack([chances / examples, outcomes / examples, examples], 1)
    return list(points.round(4).tolist())
