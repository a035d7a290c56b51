"""The report of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedmeadow.analysis.charts import line_chart
from fedmeadow.analysis.page import render
from fedmeadow.analysis.record import Record
from fedmeadow.common.tasks.metrics import mean_of
from fedmeadow.common.text import percent, size_in_words

_MOST_ROWS = 1000

_BODY = """
<h2>Scores</h2>
<p class="aside">Percent, as mean ± standard deviation over the seeds. Seconds and traffic are
those of the rounds, without the finishes.</p>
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

    def curve(self, key: str, factor: float = 1.0) -> dict[int, float]:
        curves = [record.curve(key, factor) for record in self.records]
        shared = set.intersection(*map(set, curves)) if curves else set()
        return {number: fmean(curve[number] for curve in curves) for number in shared}

    def accuracies(self, kind: str) -> dict[str, float | None]:
        found: dict[str, list[float | None]] = {}
        for one in (one for record in self.records for one in record.summary[kind]):
            found.setdefault(one["name"], []).append(one["accuracy"])
        return {name: mean_of(scores) for name, scores in found.items()}


def comparison_report(entries: Sequence[Entry], caveats: Sequence[str] = ()) -> str:
    names = [key.removesuffix("_mean") for key in entries[0].line if key.endswith("_mean")]
    failures = [failure for entry in entries for failure in entry.failures]
    return render(
        _BODY,
        title="Comparison",
        subtitle=f"{sum(len(entry.records) for entry in entries)} runs",
        stopped=bool(failures or caveats),
        conclusion=[*caveats, *_conclude(entries)],
        entries=entries,
        scores=[n for n in names if any(e.line[f"{n}_mean"] is not None for e in entries)],
        learning=[
            line_chart(title, {entry.label: entry.curve(key, factor) for entry in entries})
            for title, key, factor in (
                ("Accuracy before any finish, %", "accuracy", 100),
                ("Training loss", "train_loss", 1),
            )
        ],
        breakdowns=[
            (f"By {word}", _side_by_side(entries, kind))
            for word, kind in (("class", "classes"), ("client", "clients"), ("domain", "domains"))
        ],
        failures=failures,
    )


def _side_by_side(entries: Sequence[Entry], kind: str) -> list[tuple[str, list[float | None]]]:
    columns = [entry.accuracies(kind) for entry in entries]
    names = list(dict.fromkeys(name for column in columns for name in column))[:_MOST_ROWS]
    return [(name, [column.get(name) for column in columns]) for name in names]


def _conclude(entries: Sequence[Entry]) -> Iterator[str]:
    def ranked(score: str) -> list[tuple[float, float | None, str]]:
        rows = [(e.line[f"{score}_mean"], e.line[f"{score}_std"], e.label) for e in entries]
        return sorted((row for row in rows if row[0] is not None), key=lambda row: -row[0])

    scored = (entry.records[0].summary for entry in entries if entry.records)
    if len({tuple(one.get("unscored", ())) for one in scored if one["accuracy"] is not None}) > 1:
        yield "The rows' scores cover different clients, so they are not ranked."
        return
    if not (rows := ranked("accuracy")):
        yield "No run has a global score."
    else:
        best, spread, label = rows[0]
        yield f"{label} has the highest test accuracy, {percent(best, 1)}."
        for second, other, runner_up in rows[1:2]:
            lead = f"It leads {runner_up} by {100 * (best - second):.1f} points"
            if spread is None or other is None:
                yield f"{lead}. With one seed, that may be chance."
            else:
                within = best - second < max(spread, other)
                yield f"{lead}, {'within' if within else 'beyond'} the spread between seeds."
    for score, what in (("personal", "personal accuracy"), ("validation", "validation accuracy")):
        for best, _, label in ranked(score)[:1]:
            yield f"{label} has the highest {what}, {percent(best, 1)}."
    if failed := sum(len(entry.failures) for entry in entries):
        yield f"{failed} of the runs failed."
