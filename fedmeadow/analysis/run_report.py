"""The report of one run."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from fedmeadow.analysis.charts import heat_map, line_chart
from fedmeadow.analysis.findings import FINDINGS, show_findings
from fedmeadow.analysis.page import render
from fedmeadow.analysis.record import Record
from fedmeadow.common.text import list_failures, percent, size_in_words, some

_MOST_ROWS = 1000
_FEW_TESTS = 200

_SCORES = """
{% if details %}
<h2>Who holds which classes</h2>
<p class="aside">Training examples. A row is shaded against its own largest class.</p>
{{ parts.heat(holdings) }}
{% endif %}
{% if learning|select|list %}<h2>Learning</h2>{{ parts.charts(learning) }}{% endif %}
{% if details %}
{% if summary.accuracy is not none %}
<h2>By class</h2>
<p class="aside">Percent, worst first. Sensitivity is the share of a class that is found.
Specificity is the share of the other classes that the released model does not take for it.</p>
<div class="scroll long"><table class="scores">
<thead><tr><th class="name">Class<th>Training examples<th>Test examples
{% for stage in stages %}<th>Sensitivity, {{ stage }}{% endfor %}<th>Specificity</thead>
{% for one in classes %}
<tr><td class="name">{{ one.name }}<td>{{ one.samples }}<td>{{ one.tested }}
{% for score in one.stages %}{{ parts.bar(score) }}{% endfor %}{{ parts.bar(one.specificity) }}
{% endfor %}
</table></div>
<h2>Confusion</h2>
<p class="aside">Rows are true classes, and columns the released model's answers.</p>
{{ parts.heat(confusion) }}
{% endif %}
<h2>By client</h2>
<p class="aside">Percent, worst first. The stages are counted on the client's own test examples. The
last two columns weigh each class as the client's training data does.</p>
<div class="scroll long"><table class="scores">
<thead><tr><th class="name">Client<th>Training examples<th>Test examples
{% for stage in stages %}<th>{{ stage|capitalize }}{% endfor %}
<th>Global model<th>Personal model</thead>
{% for one in clients %}
<tr><td class="name">{{ one.name }}<td>{{ one.samples }}<td>{{ one.tested }}
{% for score in one.stages + [one.accuracy, one.personal_accuracy] %}{{ parts.bar(score) }}
{% endfor %}
{% endfor %}
</table></div>
{% for heading, rows in others if rows|length > 1 %}
<h2>{{ heading }}</h2>
<table class="scores">
{% for name, score in rows %}<tr><td class="name">{{ name }}{{ parts.bar(score) }}{% endfor %}
</table>
{% endfor %}
{% endif %}
"""
_COSTS = """
<h2>Traffic and time</h2>
<p>{{ cost }}</p>
{{ parts.charts(costs) }}
{{ parts.listing("Failures", failures, "Every reply was used.") }}
{{ parts.listing("Notes", summary.notes, "None.") }}
<h2>The experiment</h2>
<p class="aside">
{% for name, version in summary.versions.items() %}{{ name }} {{ version }} {% endfor %}</p>
<pre>{{ config }}</pre>
"""


def run_report(record: Record) -> str:
    summary, details = record.summary, record.details
    accuracies = {
        "test, before any finish": record.curve("accuracy", 100),
        "validation": record.curve("validation_accuracy", 100),
        **record.partial_curves(100),
    }
    traffic = {way: record.curve(f"bytes_{way}", 1e-6) for way in ("down", "up")}
    down, up = (size_in_words(record.total(f"bytes_{way}")) for way in traffic)
    even = traffic["down"] == traffic["up"]
    seconds = timedelta(seconds=round(record.total("seconds")))
    clients = f"{len(summary['clients']):,} clients, {len(summary['classes']):,} classes, "
    completed, verdict = summary["status"] == "completed", list(_conclude(record))
    return render(
        _SCORES + FINDINGS + _COSTS,
        title=summary["method"],
        subtitle=f"{clients if details else ''}{summary['rounds']:,} rounds",
        stopped=not completed or bool(record.caveats),
        conclusion=[*record.caveats, *verdict] if completed else [*verdict, *record.caveats],
        summary=summary,
        details=details,
        learning=[
            line_chart("Accuracy, %", accuracies),
            line_chart("Training loss", {"mean over clients": record.curve("train_loss")}),
        ],
        cost=f"The rounds took {seconds}. They sent {down} to the clients, and {up} back. "
        "That leaves out the finishes; the notes give the size of their statistics.",
        costs=[
            line_chart("Seconds", {"a round": record.curve("seconds")}),
            line_chart("Megabytes", {"each way": traffic["up"]} if even else traffic),
        ],
        failures=[
            f"Round {line['round']} left out {list_failures(line['failures'])}."
            for line in record.rounds
            if line["failed"]
        ],
        config=record.config,
        **show_findings(summary.get("findings", {})),
        **(_breakdown(summary, details) if details else {}),
    )


def _breakdown(summary: dict[str, Any], details: dict[str, Any]) -> dict[str, Any]:
    names = [one["name"] for one in summary["classes"]]
    stages = list(summary["stages"]) if summary["accuracy"] is not None else []

    def joined(kind: str) -> list[dict[str, Any]]:
        return [
            one | more | {"stages": [more["stages"].get(stage) for stage in stages]}
            for one, more in zip(summary[kind], details[kind], strict=True)
        ]

    clients = joined("clients")
    held = {(row, c): n for row, one in enumerate(clients) for c, n in one["classes"]}
    models = [(model_title(model), model["accuracy"]) for model in summary["models"]]
    return {
        "stages": [stage if stage == "trained" else f"after {stage}" for stage in stages],
        "classes": _worst_first(joined("classes")),
        "clients": _worst_first(clients),
        "holdings": heat_map([one["name"] for one in clients], names, held),
        "confusion": heat_map(names, names, {(t, p): n for t, p, n in details["confusion"]}),
        "others": [
            ("By domain", [(one["name"], one["accuracy"]) for one in summary["domains"]]),
            ("By model", models),
        ],
    }


def model_title(model: dict[str, Any]) -> str:
    covered = f", without {some(model['unscored'], 3)}" if model.get("unscored") else ""
    return f"{model['architecture']} at width {model['width']:g}{covered}"


def _worst_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda one: (_score(one) is None, _score(one)))[:_MOST_ROWS]


def _score(row: dict[str, Any]) -> float | None:
    """Without a global model, a client's is that of its personal one."""
    return row.get("personal_accuracy" if row["accuracy"] is None else "accuracy")


def _conclude(record: Record) -> Iterator[str]:
    summary = record.summary
    if summary["status"] != "completed":
        verb = "failed" if summary["status"] == "failed" else "was interrupted"
        yield f"The run {verb} after round {summary['rounds']}."
        yield f"{summary['error'] or ''} Completed rounds are saved; --resume goes on from there."
        return
    if (accuracy := summary["accuracy"]) is not None:
        balanced = summary.get("balanced_accuracy")
        covered = f", without {some(unscored)}" if (unscored := summary.get("unscored")) else ""
        yield f"The model is right on {percent(accuracy, 1)} of the test examples{covered}."
        yield f"Its balanced accuracy, the mean over classes, is {percent(balanced, 1)}."
        trained, finishes = summary["stages"]["trained"], list(summary["stages"])[1:]
        if finishes and trained is not None:
            change = 100 * (accuracy - trained)
            verb = "gained" if change >= 0 else "lost"
            yield f"Finishing with {' and '.join(finishes)} {verb} {abs(change):.1f} points."
    else:
        yield "There is no global score: the method has no global model, or there is no test data."
    for word, kind in (("class", "classes"), ("client", "clients")):
        for one in _worst_first(summary[kind])[:1]:
            if _score(one) is not None:
                yield f"The weakest {word} is {one['name']}, at {percent(_score(one), 1)}."
    if (personal := summary["personal_accuracy"]) is not None:
        yield f"On each client's own classes, its personal model averages {percent(personal, 1)}."
    tested = sum(count for *_, count in record.details["confusion"]) if record.details else 0
    if 0 < tested < _FEW_TESTS:
        yield f"There are only {tested} test examples, so these scores are rough."
    if troubled := sum(bool(line["failed"]) for line in record.rounds):
        yield f"Replies were left out of {troubled} of the rounds. See the failures below."
