"""The report of one run."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from fedmeadow.analysis.charts import LineChart, heat_map, line_chart
from fedmeadow.analysis.page import render
from fedmeadow.analysis.privacy_words import NO_PRIVACY, describe_privacy, hides_clients
from fedmeadow.analysis.record import Record
from fedmeadow.analysis.reports.findings import FINDINGS, show_findings
from fedmeadow.analysis.score_tables import curve_charts, heading, score_tables
from fedmeadow.analysis.verdict import gains, has_own_tests, headline, is_multi_label
from fedmeadow.common.tasks.classification.lead import TITLES, lead_score
from fedmeadow.common.text import list_failures, percent, size_in_words, some

_MOST_ROWS = 1000
_FEW_TESTS = 200

_SCORES = """
{% for table in tables %}{{ parts.table(table) }}{% endfor %}
{% if curves %}<h2>Curves</h2>{{ parts.charts(curves) }}{% endif %}
{% if summary.get("columns") %}
<h2>Which columns matter</h2>
<p class="aside">The effect is the standard deviation of the model's log odds as one column varies
and the others stay. It describes the model, and is no claim about causes.</p>
<div class="scroll long"><table class="scores">
<thead><tr><th class="name">Column<th>Effect
<th class="name">What makes {{ summary.positive }} likelier</thead>
{% for one in summary.columns %}
<tr><td class="name">{{ one.name }}<td>{{ "%.2f" % one.effect }}<td class="name">{{ one.raised_by }}
{% endfor %}
</table></div>
{% endif %}
{% if details and not hidden %}
<h2>Who holds which classes</h2>
<p class="aside">Training examples. A row is shaded against its own largest class.</p>
{{ parts.heat(holdings) }}
{% endif %}
{% if learning|select|list %}<h2>Learning</h2>{{ parts.charts(learning) }}{% endif %}
{% if details %}
{% if summary.accuracy is not none %}
<h2>By class and stage</h2>
<p class="aside">Percent, worst first. Sensitivity is the share of a class that is found.
Specificity is the share of the other classes that the released model does not take for it.</p>
<div class="scroll long"><table class="scores">
<thead><tr><th class="name">Class<th>Training examples<th>Test examples
{% for stage in stages %}<th>Sensitivity, {{ stage }}{% endfor %}<th>Specificity</thead>
{% for one in classes %}
<tr><td class="name">{{ one.name }}<td>{{ "n/a" if one.samples is none else one.samples }}
<td>{{ one.tested }}
{% for score in one.stages %}{{ parts.bar(score) }}{% endfor %}{{ parts.bar(one.specificity) }}
{% endfor %}
</table></div>
{% if details.confusion %}
<h2>Confusion</h2>
<p class="aside">Rows are true classes, and columns the released model's answers.</p>
{{ parts.heat(confusion) }}
{% endif %}
{% endif %}
{% if not hidden %}
<h2>By client</h2>
<p class="aside">Accuracy in percent, worst first, on the client's own test examples. For a dealt
client, the last two columns take the whole test set, and weigh its classes as the client's.</p>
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
{% endif %}
{% for heading, rows in others if rows|length > 1 %}
<h2>{{ heading }}</h2>
<table class="scores">
{% for name, score in rows %}<tr><td class="name">{{ name }}{{ parts.bar(score) }}{% endfor %}
</table>
{% endfor %}
{% endif %}
"""
_COSTS = """
<h2>Privacy</h2>
{% for text in privacy %}<p>{{ text }}</p>{% endfor %}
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
    summary = record.summary
    details = record.details
    traffic = {way: record.curve(f"bytes_{way}", 1e-6) for way in ("down", "up")}
    down, up = (size_in_words(record.total(f"bytes_{way}")) for way in traffic)
    even = traffic["down"] == traffic["up"]
    seconds = timedelta(seconds=round(record.total("seconds")))
    clients = f"{len(summary['clients']):,} clients, {len(summary['classes']):,} classes, "
    completed = summary["status"] == "completed"
    verdict = list(_conclude(record))
    return render(
        _SCORES + FINDINGS + _COSTS,
        title=summary["method"],
        subtitle=f"{clients if details else ''}{summary['rounds']:,} rounds",
        stopped=not completed or bool(record.caveats or summary.get("warnings")),
        conclusion=[*record.caveats, *verdict] if completed else [*verdict, *record.caveats],
        summary=summary,
        details=details,
        hidden=hides_clients(summary),
        privacy=list(describe_privacy(summary)) or [NO_PRIVACY],
        tables=score_tables(summary, summary["clients"]),
        curves=list(curve_charts((details or {}).get("curves", {})).values()),
        learning=list(learning_charts(record).values()),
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


def learning_charts(record: Record) -> dict[str, LineChart]:
    """By the name of their files."""
    key = "accuracy" if record.summary.get("score") in (None, "accuracy") else "balanced_accuracy"
    scores = {
        "test, before any finish": record.curve(key, 100),
        "validation": record.curve(f"validation_{key}", 100),
        **record.partial_curves(key, 100),
    }
    charts = {
        "learning": line_chart(f"{heading(key)}, %", scores),
        "loss": line_chart("Training loss", {"mean over clients": record.curve("train_loss")}),
    }
    return {name: chart for name, chart in charts.items() if chart}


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
    key = summary.get("score") or _earlier_lead(record)
    if summary["accuracy"] is not None:
        yield from _global_model(summary, key)
    elif (summary.get("privacy") or {}).get("epsilon"):
        yield "There is no global score. Under a privacy budget, real sites keep theirs."
    else:
        yield "There is no global score: the method has no global model, or there is no test data."
    yield from summary.get("warnings", ())
    yield from gains(summary, summary["clients"])
    if is_multi_label(summary):
        key = "balanced_accuracy"  # personal models rank on different scales
    for one in _worst_first(summary["classes"])[:1]:
        if one["accuracy"] is not None and not is_multi_label(summary):
            yield f"The weakest class is {one['name']}, at {percent(one['accuracy'], 1)}."
    if key == "accuracy":
        for one in _worst_first(summary["clients"])[:1]:
            if _score(one) is not None:
                yield f"The weakest client is {one['name']}, at {percent(_score(one), 1)}."
        if summary["personal_accuracy"] is not None:
            yield _personal_in_words(summary)
    elif personal := summary.get("personal"):
        yield f"The personal models have a {TITLES[key]} of {percent(personal[key], 1)}."
    tested = sum(count for *_, count in record.details["confusion"]) if record.details else 0
    if 0 < tested < _FEW_TESTS:
        yield f"There are only {tested} test examples, so these scores are rough."
    troubled = sum(bool(line["failed"]) for line in record.rounds)
    if troubled:
        yield f"Replies were left out of {troubled} of the rounds. See the failures below."


def _personal_in_words(summary: dict[str, Any]) -> str:
    """Return the personal accuracy, beside the global figure that is averaged in the same way."""
    if has_own_tests(summary):
        accuracy = percent(summary["personal"]["accuracy"], 1)
        return f"Over all test examples, the sites' personal models have an accuracy of {accuracy}."
    text = "On each client's own classes, its personal model averages "
    text += percent(summary["personal_accuracy"], 1)
    if summary["accuracy"] is not None and summary["fairness"]:
        text += f", and the global model {percent(summary['fairness']['mean'], 1)}"
    return text + "."


def _global_model(summary: dict[str, Any], key: str) -> Iterator[str]:
    unscored = summary.get("unscored")
    covered = f", without {some(unscored)}," if unscored else ""
    if "baseline" in summary:
        yield from headline(summary, covered)
    else:
        for own in dict.fromkeys([key, "accuracy", "balanced_accuracy"]):
            yield f"The model's {TITLES[own]}{covered} is {percent(summary.get(own), 1)}."
    stages = summary.get("stages" if key == "accuracy" else "balanced_stages", {})
    key = "balanced_accuracy" if is_multi_label(summary) else key
    if len(stages) > 1 and stages["trained"] is not None:
        change = 100 * (summary[key] - stages["trained"])
        finishes = " and ".join(list(stages)[1:])
        verb = "gained" if change >= 0 else "lost"
        yield f"Finishing with {finishes} {verb} {abs(change):.1f} points of {TITLES[key]}."
    chosen = summary.get("selected")
    if chosen:
        yield f"Round {chosen['round']} was released, for its validation {TITLES[chosen['score']]}."


def _earlier_lead(record: Record) -> str:
    """Earlier releases named none."""
    return lead_score(one["tested"] for one in (record.details or {}).get("classes", ()))
