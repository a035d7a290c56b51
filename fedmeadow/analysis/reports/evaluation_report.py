"""The reports of `evaluate` and of `leave-out`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedmeadow.analysis.page import render
from fedmeadow.analysis.score_tables import curve_charts, score_tables, site_table
from fedmeadow.analysis.tables import Figure, Table
from fedmeadow.analysis.verdict import headline, whose_scores
from fedmeadow.common.tasks.classification.lead import TITLES

_BODY = """
{% for table in tables %}{{ parts.table(table) }}{% endfor %}
{% if curves %}<h2>Curves</h2>{{ parts.charts(curves) }}{% endif %}
{{ parts.listing("Notes", notes, "None.") }}
"""


def evaluation_report(result: Mapping[str, Any]) -> str:
    return render(
        _BODY,
        title="Evaluation",
        subtitle=f"{result['tested']:,} examples in {result['tested_groups']:,} groups",
        stopped=bool(result["caveats"] or result["warnings"]),
        conclusion=[*result["caveats"], *headline(result), *result["warnings"]],
        tables=score_tables(result, result["sites"]),
        curves=list(curve_charts(result["curves"]).values()),
        notes=result["notes"],
    )


def leave_out_table(results: Sequence[Mapping[str, Any]]) -> Table:
    scores = {
        "score": next((one["score"] for one in results if one["score"] != "accuracy"), "accuracy"),
        # The rarer class may differ without one site, and then no column can count it.
        "positive": results[0]["positive"] if len({r["positive"] for r in results}) == 1 else None,
    }
    table = site_table(scores, results)
    aside = "Each row is a model that never saw that site, scored on all of the site's examples."
    aside = " ".join([aside, *whose_scores(results)])
    return Table("leave-out", "On a site that was left out", table.columns, table.rows, aside)


def leave_out_conclusion(results: Sequence[Mapping[str, Any]]) -> list[str]:
    said = []
    for one in results:
        score = Figure.of(one, one["score"])
        guess = Figure.of(one["baseline"], one["score"])
        said.append(
            f"On {one['name']}, the {TITLES[one['score']]} is {score.in_words()}, against "
            f"{guess.in_words()} for the largest class."
        )
    remarks = (f"{r['name']}: {text}" for r in results for text in (*r["caveats"], *r["warnings"]))
    return [*said, *whose_scores(results), *remarks]


def leave_out_report(results: Sequence[Mapping[str, Any]]) -> str:
    curves = {
        one["name"]: one["curves"][one["positive"]]
        for one in results
        if one["positive"] in one["curves"]
    }
    return render(
        _BODY,
        title="Leaving out each site",
        subtitle=f"{len(results)} runs",
        stopped=any(one["caveats"] for one in results),
        conclusion=leave_out_conclusion(results),
        tables=[leave_out_table(results)],
        curves=list(curve_charts(curves).values()),
        notes=[],
    )
