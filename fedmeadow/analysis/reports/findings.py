"""The sections of a report that show what `alignment`, `diagnostics` and `fedpw` found."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from fedmeadow.analysis.charts import LineChart, line_chart
from fedmeadow.analysis.page import Gallery, Section
from fedmeadow.common.tasks.figures import Figure, Table, decimal_cell
from fedmeadow.common.tasks.scoring import Score

SHARE = Score("share", "share")


def finding_sections(findings: Mapping[str, Any]) -> Iterator[Section]:
    """Yield the sections for a summary's `findings`."""
    if findings.get("alignment"):
        yield from _alignment(findings["alignment"]["rounds"])
    if findings.get("diagnostics"):
        yield from _diagnostics(findings["diagnostics"])


def fedpw_sections(rounds: Sequence[Mapping[str, Any]]) -> Iterator[Section]:
    """Yield which of FedPW's tracks led, and how far its weights were from equal."""
    logs = {line["round"]: line["fedpw"] for line in rounds if "balance" in line.get("fedpw", {})}
    if not logs:
        return
    balance = {number: 100 * log["balance"] for number, log in logs.items()}
    top = {
        number: 100 * _top_quarter(list(log["weights"].values())) for number, log in logs.items()
    }
    by_consensus = sum(share > 50 for share in balance.values())
    aside = (
        f"The consensus led in {by_consensus} of {len(logs)} rounds, and the loss in the others. "
        f"The top quarter of the clients had {fmean(top.values()):.1f} % of the weight on average, "
        "where equal weights would give them 25 %."
    )
    charts = [
        line_chart("The consensus track's say, %", {"say": balance}),
        line_chart("Weight of the top quarter, %", {"weight": top}),
    ]
    yield Gallery("FedPW's weights", charts, aside)


def _top_quarter(weights: list[float]) -> float:
    """Return the weight of the heaviest quarter. The client on its border counts in part."""
    quarter = len(weights) / 4
    ranked = sorted(weights, reverse=True)
    return sum(weight * min(max(quarter - rank, 0), 1) for rank, weight in enumerate(ranked))


def _alignment(snapshots: list[dict[str, Any]]) -> Iterator[Section]:
    shares = {snapshot["round"]: 100 * snapshot["misaligned"] for snapshot in snapshots}
    aside = (
        "The share of filters whose output, at that round, mostly has the opposite sign of the "
        "final model's. It falls to 0 by construction, so compare runs at round 0. Under label "
        "skew, misaligned filters learn slowly, and a pre-trained start has fewer."
    )
    yield Gallery(
        "Misaligned filters", [line_chart("Misaligned, %", {"all layers": shares})], aside
    )
    rows = [
        [layer, *(Figure(SHARE, snapshot["layers"][layer]) for snapshot in snapshots)]
        for layer in snapshots[0]["layers"]
    ]
    yield Table("", ["Layer", *(f"Round {number}" for number in shares)], rows, has_bars=True)


def _diagnostics(found: Mapping[str, Any]) -> Iterator[Section]:
    diversity = {
        "measured": {entry["round"]: entry["value"] for entry in found["diversity"]},
        "identical updates": {entry["round"]: 1 / entry["clients"] for entry in found["diversity"]},
    }
    aside = (
        "It is lowest if all clients' updates are alike, 1 if they are unrelated, and above 1 if "
        "they cancel."
    )
    yield Gallery("Gradient diversity", [line_chart("Gradient diversity", diversity)], aside)
    if found["cka"]:
        rows = [[layer, Figure(SHARE, cka)] for layer, cka in found["cka"].items()]
        aside = (
            "Linear CKA in percent, between clients' models after their last local training. "
            "Under label skew it falls towards the head."
        )
        title = "How alike the clients' layers are"
        yield Table(title, ["Layer", "CKA"], rows, aside, has_bars=True)
    heads = found["heads"]
    if heads:
        shared = [head for head in heads if head["name"].startswith("global, ")]
        charts = [_norms("The global head", shared), _norms("Clients' heads", heads[len(shared) :])]
        aside = "A head whose rows grow with their class's count favours frequent classes."
        yield Gallery("Head norms against class counts", charts, aside)
        rows = [
            [head["name"], decimal_cell(head["ratio"]), decimal_cell(head["correlation"])]
            for head in heads
        ]
        yield Table("", ["Head", "Longest row over shortest", "Rank correlation"], rows)
    aside = (
        "One class's features by falling mean, each curve against its own largest value. Weak "
        "features with a large relative variance are noise. Grey marks those that FedLoGe's "
        "classifier ignores for this class."
    )
    yield Gallery("Features", list(map(_features, found["features"])), aside)


def _norms(title: str, heads: list[dict[str, Any]]) -> LineChart | None:
    series = {}
    for head in heads:
        mean = fmean(head["norms"])
        if mean:
            pairs = zip(head["counts"], head["norms"], strict=True)
            series[head["name"]] = [(count, norm / mean) for count, norm in pairs]
    return line_chart(f"{title}: row length over the mean", series, "examples", joined=False)


def _features(plot: dict[str, Any]) -> LineChart | None:
    title = f"Class {plot['class']}"
    relative = plot["relative_variances"]
    masked = set(plot["masked"])
    if 0 < len(masked) < len(relative):
        ignored = median(relative[place] for place in masked)
        kept = median(value for place, value in enumerate(relative) if place not in masked)
        title += f": median relative variance {ignored:.2f} ignored, {kept:.2f} kept"
    # Nearly dead features would flatten the rest of the curve.
    curves = {"log(1 + relative variance)": list(map(math.log1p, relative)), "mean": plot["means"]}
    series = {
        label: {place: value / max(*values, 1e-12) for place, value in enumerate(values)}
        for label, values in curves.items()
    }
    return line_chart(title, series, "feature", shaded=plot["masked"])
