"""The part of a report that shows what `alignment` and `diagnostics` found."""

import math
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

from fedmeadow.analysis.charts import LineChart, line_chart

FINDINGS = """
{% if alignment %}
<h2>Misaligned filters</h2>
<p class="aside">The share of filters whose output, at that round, mostly has the opposite sign of
the final model's. It falls to 0 by construction, so compare runs at round 0. Under label skew,
misaligned filters learn slowly, and a pre-trained start has fewer.</p>
{{ parts.charts([alignment.chart]) }}
<div class="scroll long"><table class="scores">
<thead><tr><th class="name">Layer{% for one in alignment.rounds %}<th>Round {{ one.round }}
{% endfor %}</thead>
{% for layer in alignment.rounds[0].layers %}
<tr><td class="name">{{ layer }}
{% for one in alignment.rounds %}{{ parts.bar(one.layers[layer]) }}{% endfor %}
{% endfor %}
</table></div>
{% endif %}
{% if diagnostics %}
{% if diagnostics.diversity %}
<h2>Gradient diversity</h2>
<p class="aside">It is lowest if all clients' updates are alike, 1 if they are unrelated, and
above 1 if they cancel.</p>
{{ parts.charts([diagnostics.diversity]) }}
{% endif %}
{% if diagnostics.cka %}
<h2>How alike the clients' layers are</h2>
<p class="aside">Linear CKA in percent, between clients' models after their last local training.
Under label skew it falls towards the head.</p>
<div class="scroll long"><table class="scores">
{% for layer, cka in diagnostics.cka.items() %}
<tr><td class="name">{{ layer }}{{ parts.bar(cka) }}{% endfor %}
</table></div>
{% endif %}
{% if diagnostics.heads %}
<h2>Head norms against class counts</h2>
<p class="aside">A head whose rows grow with their class's count favours frequent classes.</p>
{{ parts.charts(diagnostics.norms) }}
<table class="scores">
<thead><tr><th class="name">Head<th>Longest row over shortest<th>Rank correlation</thead>
{% for one in diagnostics.heads %}
<tr><td class="name">{{ one.name }}
{% for value in (one.ratio, one.correlation) %}<td>{{ "n/a" if value is none else "%.2f" % value }}
{% endfor %}
{% endfor %}
</table>
{% endif %}
{% if diagnostics.features %}
<h2>Features</h2>
<p class="aside">One class's features by falling mean, each curve against its own largest value.
Weak features with a large relative variance are noise. Grey marks those that FedLoGe's classifier
ignores for this class.</p>
{{ parts.charts(diagnostics.features) }}
{% endif %}
{% endif %}
"""


def show_findings(findings: Mapping[str, Any]) -> dict[str, Any]:
    """The values that `FINDINGS` reads."""
    shown: dict[str, Any] = {"alignment": None, "diagnostics": None}
    found = findings.get("alignment")
    if found:
        shares = {one["round"]: 100 * one["misaligned"] for one in found["rounds"]}
        shown["alignment"] = found | {"chart": line_chart("Misaligned, %", {"all layers": shares})}
    found = findings.get("diagnostics")
    if found:
        diversity = {
            "measured": {one["round"]: one["value"] for one in found["diversity"]},
            "identical updates": {one["round"]: 1 / one["clients"] for one in found["diversity"]},
        }
        shared = [head for head in found["heads"] if head["name"].startswith("global, ")]
        own = found["heads"][len(shared) :]
        shown["diagnostics"] = found | {
            "diversity": line_chart("Gradient diversity", diversity),
            "norms": [_norms("The global head", shared), _norms("Clients' heads", own)],
            "features": list(map(_features, found["features"])),
        }
    return shown


def _norms(title: str, heads: list[dict[str, Any]]) -> LineChart | None:
    series = {
        head["name"]: [
            (n, norm / mean) for n, norm in zip(head["counts"], head["norms"], strict=True)
        ]
        for head in heads
        if (mean := fmean(head["norms"]))
    }
    return line_chart(f"{title}: row length over the mean", series, "examples", joined=False)


def _features(plot: dict[str, Any]) -> LineChart | None:
    title = f"Class {plot['class']}"
    relative = plot["relative_variances"]
    masked = plot["masked"]
    if 0 < len(masked) < len(relative):
        kept = set(range(len(relative))) - set(masked)
        ignored, used = (median(relative[place] for place in places) for places in (masked, kept))
        title += f": median relative variance {ignored:.2f} ignored, {used:.2f} kept"
    # Nearly dead features would flatten the rest of the curve.
    curves = {"log(1 + relative variance)": list(map(math.log1p, relative)), "mean": plot["means"]}
    series = {
        label: {place: value / max(*values, 1e-12) for place, value in enumerate(values)}
        for label, values in curves.items()
    }
    return line_chart(title, series, "feature", shaded=masked)
