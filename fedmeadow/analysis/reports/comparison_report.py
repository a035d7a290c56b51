"""The report of a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedmeadow.analysis.charts import LineChart, line_chart
from fedmeadow.analysis.page import render
from fedmeadow.analysis.record import Record
from fedmeadow.common.tasks.classification.lead import TITLES
from fedmeadow.common.tasks.fairness import mean_of
from fedmeadow.common.text import size_in_words

_MOST_ROWS = 1000

_BODY = """
<h2>Scores</h2>
<p class="aside">Percent, as mean ± standard deviation over the seeds. Seconds and traffic are
those of the rounds, without the finishes. Further down, a method without a global model is shown
by its personal ones.</p>
<div class="scroll"><table class="scores">
<thead><tr><th class="name">Method<th>Seeds
{% for name in scores %}<th>{{ name|replace("_", " ")|capitalize }}{% endfor %}
<th>Seconds<th>Traffic</thead>
{% for one in entries %}
<tr><td class="name">{{ one.label }}<td>{{ one.line.seeds }}
{% for name in scores %}{{ parts.bar(one.line[name ~ "_mean"], one.line[name ~ "_std"]) }}
{% endfor %}
<td>{{ one.mean("seconds")|round|int }}<td>{{ one.traffic }}
{% endfor %}
</table></div>
{% if learning|select|list %}<h2>Learning</h2>{{ parts.charts(learning) }}{% endif %}
{% for heading, rows in breakdowns if rows %}
<h2>{{ heading }}</h2>
<div class="scroll long"><table class="scores">
<thead><tr><th>{% for one in entries %}<th>{{ one.label }}{% endfor %}</thead>
{% for name, row in rows %}
<tr><td class="name">{{ name }}{% for score in row %}{{ parts.bar(score) }}{% endfor %}
{% endfor %}
</table></div>
{% endfor %}
{{ parts.listing("Failures", failures, "Every run was completed.") }}
<h2>The experiments</h2>
<p class="aside">The first seed of each. Every run's own report is METHOD/seed-N/report.html.</p>
{% for one in entries if one.records %}
<details><summary>{{ one.label }}</summary><pre>{{ one.records[0].config }}</pre></details>
{% endfor %}
"""


@dataclass(frozen=True)
class Entry:
    """A row of the comparison, with its completed runs."""

    label: str
    line: Mapping[str, Any]
    records: Sequence[Record]
    failures: Sequence[str]

    @property
    def traffic(self) -> str:
        return size_in_words(self.mean("bytes_up") + self.mean("bytes_down"))

    def mean(self, key: str) -> float:
        return mean_of(record.total(key) for record in self.records) or 0.0

    def curves(self, key: str, factor: float = 1.0) -> dict[int, list[float]]:
        """Each seed's value, by round. The released model's stands after the last."""
        curves = [record.curve(key, factor) for record in self.records]
        for curve, record in zip(curves, self.records, strict=True):
            released = record.summary.get(key)
            if released is not None:
                curve[record.summary["rounds"] + 1] = factor * released
        shared = set.intersection(*map(set, curves)) if curves else set()
        return {number: [curve[number] for curve in curves] for number in sorted(shared)}

    def scores(self, kind: str, key: str) -> dict[str, float | None]:
        """Without a global model, they are those of the personal ones."""
        found: dict[str, list[float | None]] = {}
        for summary in (record.summary for record in self.records):
            rows = [(one["name"], one.get(key)) for one in summary[kind]]
            if summary["accuracy"] is None and kind == "clients":
                rows = [
                    (one["name"], one.get("personal", {}).get(key, one.get(f"personal_{key}")))
                    for one in summary[kind]
                ]
            elif summary["accuracy"] is None and kind == "classes" and summary.get("personal"):
                rows = [(one["name"], one["sensitivity"]) for one in summary["personal"][kind]]
            for name, score in rows:
                found.setdefault(name, []).append(score)
        return {name: mean_of(scores) for name, scores in found.items()}


def comparison_report(
    entries: Sequence[Entry], verdict: Mapping[str, Any], caveats: Sequence[str] = ()
) -> str:
    names = [key.removesuffix("_mean") for key in entries[0].line if key.endswith("_mean")]
    names.sort(key=lambda name: name != verdict["score"])
    failures = [failure for entry in entries for failure in entry.failures]
    failed = [f"{len(failures)} of the runs failed."] if failures else []
    by_site = "balanced_accuracy" if verdict["score"] == "balanced_accuracy" else "accuracy"
    return render(
        _BODY,
        title="Comparison",
        subtitle=f"{sum(len(entry.records) for entry in entries)} runs",
        stopped=bool(failures or caveats),
        conclusion=[*caveats, *verdict["conclusion"], *failed],
        entries=entries,
        scores=[n for n in names if any(e.line[f"{n}_mean"] is not None for e in entries)],
        learning=list(comparison_charts(entries, verdict).values()),
        breakdowns=[
            ("By class: sensitivity", _side_by_side(entries, "classes", "accuracy")),
            ("By client", _side_by_side(entries, "clients", "accuracy") * (by_site == "accuracy")),
            (
                "By site: balanced accuracy",
                _side_by_side(entries, "clients", by_site) * (by_site != "accuracy"),
            ),
            ("By site: AUROC", _side_by_side(entries, "clients", "auroc")),
            ("By domain", _side_by_side(entries, "domains", "accuracy")),
        ],
        failures=failures,
    )


def comparison_charts(entries: Sequence[Entry], verdict: Mapping[str, Any]) -> dict[str, LineChart]:
    """By the name of their files. A band reaches from the lowest seed to the highest."""
    lead = "accuracy" if verdict["score"] == "accuracy" else "balanced_accuracy"
    key, whose = (
        (f"validation_{lead}", "Validation") if verdict["split"] != "test" else (lead, "Test")
    )
    charts = {}
    for name, title, own, factor in (
        ("learning", f"{whose} {TITLES[lead]}, %. The last step is the finish", key, 100),
        ("loss", "Training loss", "train_loss", 1),
    ):
        curves = {entry.label: entry.curves(own, factor) for entry in entries}
        means = {label: {x: fmean(ys) for x, ys in c.items()} for label, c in curves.items()}
        ranges = {label: {x: (min(y), max(y)) for x, y in c.items()} for label, c in curves.items()}
        charts[name] = line_chart(title, means, ranges=ranges)
    return {name: chart for name, chart in charts.items() if chart}


def _side_by_side(
    entries: Sequence[Entry], kind: str, key: str
) -> list[tuple[str, list[float | None]]]:
    columns = [entry.scores(kind, key) for entry in entries]
    names = list(dict.fromkeys(name for column in columns for name in column))[:_MOST_ROWS]
    rows = [(name, [column.get(name) for column in columns]) for name in names]
    return rows if any(score is not None for _, row in rows for score in row) else []
