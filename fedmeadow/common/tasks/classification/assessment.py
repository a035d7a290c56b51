"""All scores of one model of classes, whether one client holds the examples or many."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.tasks.classification import histograms
from fedmeadow.common.tasks.classification.counts import COUNT, ClassOutputs
from fedmeadow.common.tasks.classification.estimates import (
    ACCURACY,
    AUROC,
    KEYS,
    LARGEST,
    Estimates,
)
from fedmeadow.common.tasks.classification.intervals import with_intervals
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import (
    Ask,
    Assessment,
    Described,
    group_squares,
    student,
    with_their_intervals,
)

_MOST_CURVES = 7


@dataclass(frozen=True)
class ClassAssessment(Assessment):
    """Both arrays have a row a class, and a last row for all classes together.

    The table has a column for each of `KEYS`. The totals are the examples, the answers, the right
    answers, the groups, and the summed probabilities.
    """

    classes: Sequence[str]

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


def gain(pair: Sequence[ClassOutputs], asks: Sequence[Ask]) -> Array:
    """Return by how much the first of two models beats the second, with a paired interval."""
    values = []
    influences: list[Array] = []
    for outputs, ask in zip(pair, asks, strict=True):
        found = estimate(ask, ["test"], outputs.classes, outputs.decision)["test"]
        values.append(found.values[-1])
        influences += deque(found.influences(outputs), maxlen=1)  # the last is the overall one
    groups = np.unique(outputs.groups, return_inverse=True)[1]
    variances = group_squares(influences[0] - influences[1], groups)
    held = () if outputs.decision.multi_label else np.unique(outputs.labels)
    behind = [len(set(groups[outputs.has(label)])) for label in held]
    # With two classes, nearly all of the noise is the rarer one's.
    freedom = max((min(behind) if len(behind) == 2 else groups.max() + 1) - 1, 1)
    reach = student(freedom) * np.sqrt(variances * (freedom + 1) / freedom)
    table = (values[0] - values[1])[:, None] + reach[:, None] * [0, -1, 1]
    return np.asarray(table.clip(-LARGEST[:, None], LARGEST[:, None]))


def assessment_of(classes: Sequence[str], estimates: Estimates, spread: Arrays) -> ClassAssessment:
    """Return the estimates with the intervals that the clients' summed `spread` gives."""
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
    curves = {
        classes[label]: histograms.curves(counts["histograms"][label])
        | {"reliability": _reliability(counts["reliability"][label])}
        for label in drawn[: 1 if is_binary else _MOST_CURVES]
    }
    table = with_intervals(estimates, spread)
    return ClassAssessment(table, np.vstack([by_class, overall]), classes, curves=curves)


def _reliability(sums: Array) -> list[list[float]]:
    """Return the mean probability, the true rate and the examples of each bin that has any."""
    examples, chances, outcomes = sums[:, sums[0] > 0]
    points = np.stack([chances / examples, outcomes / examples, examples], 1)
    return list(points.round(4).tolist())
