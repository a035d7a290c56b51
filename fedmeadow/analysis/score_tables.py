"""The tables and curves of one model's scores, from a summary or from `evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedmeadow.analysis.charts import LineChart, line_chart
from fedmeadow.analysis.tables import Cell, Figure, Table
from fedmeadow.analysis.verdict import gain_keys, is_multi_label
from fedmeadow.common.tasks.classification.lead import TITLES

Scores = Mapping[str, Any]

_MOST_ROWS = 1000
_SHORT = ("ppv", "npv", "ece")
_UNITS = (
    "Percent, but for AUROC, average precision and the Brier score. In brackets is the 95 % "
    "interval, for which the examples of one group count as dependent."
)


def heading(key: str) -> str:
    return TITLES[key][0].upper() + TITLES[key][1:]


def _columns(keys: Sequence[str]) -> list[str]:
    """Short, since there are many. The first table spells them out."""
    return [key.upper() if key in _SHORT else heading(key) for key in keys]


def is_binary(scores: Scores) -> bool:
    return len(scores["classes"]) == 2 and not is_multi_label(scores)


def overall_table(scores: Scores) -> Table:
    keys = dict.fromkeys([scores["score"], *TITLES])
    blind = "Always the commoner answer" if is_multi_label(scores) else "Always the largest class"
    columns = {"Test": scores, blind: scores["baseline"]}
    columns |= {"Validation": scores["validation"]} if scores.get("validation") else {}
    rows: list[list[Cell]] = [
        [
            heading(key) + f" ({key.upper()})" * (key in _SHORT),
            *(Figure.of(own, key) for own in columns.values()),
        ]
        for key in keys
    ]
    whose = (
        f"From AUROC on, the scores are those of {scores['positive']}."
        if is_binary(scores)
        else "From AUROC to the predictive values, the scores are means over the classes."
    )
    if is_multi_label(scores):
        whose = "Each score is a mean over the findings."
    return Table("overall", "Scores", ["Score", *columns], rows, f"{_UNITS} {whose}")


def class_table(scores: Scores) -> Table:
    keys = ("sensitivity", "specificity", "ppv", "npv", "auroc", "auprc", "ece")
    rows: list[list[Cell]] = [
        [one["name"], one["tested"], one["found"], *(Figure.of(one, key) for key in keys)]
        for one in scores["classes"][:_MOST_ROWS]
    ]
    columns = ["Class", "Examples", "Found", *_columns(keys)]
    if is_multi_label(scores):
        for row, one in zip(rows, scores["classes"], strict=True):
            row.append(f"{one.get('threshold', 0.5):.3g}")
        return Table("classes", "By finding", ["Finding", *columns[1:], "Threshold"], rows)
    return Table("classes", "Each class against the others", columns, rows)


def site_table(scores: Scores, sites: Sequence[Scores], model: str = "") -> Table:
    """`model` names the entry of a site that has the scores, if the site itself has not."""
    keys = list(dict.fromkeys([scores["score"], "auroc", "auprc", "sensitivity", "specificity"]))
    keys += ["ppv", "npv", "ece"]
    rows: list[list[Cell]] = []
    for site in sites[:_MOST_ROWS]:
        own = site.get(model, {}) if model else site
        if "intervals" in own:
            cases = [one for one in own["classes"] if one["name"] == scores["positive"]]
            leading = [cases[0] if cases and key in cases[0] else own for key in keys]
            figures = map(Figure.of, leading, keys)
            rows.append([site["name"], own["tested"], *(one["tested"] for one in cases), *figures])
    counts = ["Examples", *([f"Of {scores['positive']}"] if scores["positive"] else [])]
    whose = f"From AUROC on, the scores are those of {scores['positive']}." * (len(counts) > 1)
    title = "Each site's personal model" if model else "By site"
    return Table(model or "sites", title, ["Site", *counts, *_columns(keys)], rows, whose)


def gain_table(scores: Scores, sites: Sequence[Scores]) -> Table:
    rows: list[list[Cell]] = []
    keys = gain_keys(scores)
    for site in (site for site in sites[:_MOST_ROWS] if "alone" in site):
        joined = site if "gain" in site else site["personal"]
        sides = ((site["alone"], False), (joined, False), (joined["gain"], True))
        figures = (Figure.of(own, key, signed) for key in keys for own, signed in sides)
        rows.append([site["name"], joined["tested"], *figures])
    columns = [f"{heading(key)}, {side}" for key in keys for side in ("alone", "joined", "gain")]
    aside = (
        "Each site trained the same start alone, for as many rounds. Both models are scored on "
        "the site's own test examples, by scores that their answers aim at alike. The interval of "
        "a gain is paired, and leaves out the luck of training."
    )
    return Table("alone", "Is it worth joining?", ["Site", "Examples", *columns], rows, aside)


def score_tables(scores: Scores, sites: Sequence[Scores]) -> list[Table]:
    """None for a run of an earlier release, which has no such scores."""
    if "baseline" not in scores:
        return []
    tables = [overall_table(scores), class_table(scores)] if scores["tested"] else []
    tables += [site_table(scores, sites), gain_table(scores, sites)]
    shared = tables[-2]
    personal = site_table(scores, sites, "personal")
    return [one for one in (*tables, *[personal] * (personal.rows != shared.rows)) if one.rows]


def curve_charts(curves: Mapping[str, Any]) -> dict[str, LineChart]:
    """By the name of their files."""

    def chart(kind: str, title: str, x_label: str, diagonal: str = "") -> LineChart | None:
        series = {
            name: [(100 * x, 100 * y) for x, y, *_ in own[kind]] for name, own in curves.items()
        }
        guide = {diagonal: [(0.0, 0.0), (100.0, 100.0)]} if diagonal and series else {}
        return line_chart(title, series, x_label, in_order=True, guides=guide)

    charts = {
        "roc": chart("roc", "ROC: sensitivity, %", "100 - specificity, %", "chance"),
        "precision-recall": chart("precision_recall", "Precision, %", "recall, %"),
        "reliability": chart(
            "reliability", "Reliability: true rate, %", "predicted probability, %", "calibrated"
        ),
    }
    return {name: one for name, one in charts.items() if one}
