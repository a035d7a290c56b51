"""The reports of `evaluate` and of `leave-out`."""

from collections.abc import Sequence
from dataclasses import replace

from fedmeadow.analysis.model_scores import curve_charts, curve_gallery, score_tables
from fedmeadow.analysis.page import Gallery, Section, listing, render_page
from fedmeadow.common.tasks.figures import Figure, Table
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import ExternalScores, Scores


def evaluation_report(result: ExternalScores) -> str:
    """Return the HTML page of a model's scores on new data."""
    conclusion = [*result.caveats, *presenter_of(result.task).headline(result), *result.warnings]
    sections: list[Section] = [
        *score_tables(result),
        curve_gallery(result, result.task, result.curves),
        listing("Notes", result.notes),
    ]
    subtitle = f"{result.tested:,} examples in {result.tested_groups:,} groups"
    alarm = bool(result.caveats or result.warnings)
    return render_page("Evaluation", subtitle, conclusion, sections, alarm)


def leave_out_table(results: Sequence[ExternalScores]) -> Table:
    """Return a row for each site, with the scores of the model that was trained without it."""
    presenter = presenter_of(results[0].task)
    # The basic score leads only if it does so at every site.
    leads = [result.score for result in results if result.score != presenter.basic.key]
    # The rarer class may differ without one site, and then no column can count it.
    positives = {result.positive for result in results}
    together = Scores(
        score=leads[0] if leads else presenter.basic.key,
        positive=results[0].positive if len(positives) == 1 else None,
    )
    table = presenter.site_table(together, {result.name: result for result in results})
    aside = "Each row is a model that never saw that site, scored on all of the site's examples."
    aside = " ".join([aside, *presenter.whose_scores(results)])
    return replace(table, name="leave-out", title="On a site that was left out", aside=aside)


def leave_out_conclusion(results: Sequence[ExternalScores]) -> list[str]:
    """Return each site's leading score in a sentence, and then all caveats and warnings."""
    presenter = presenter_of(results[0].task)
    said = []
    for result in results:
        lead = presenter.lead(result)
        said.append(
            f"On {result.name}, the {lead.title} is {Figure.of(lead, result).in_words()}, against "
            f"{presenter.baseline(result, lead.key).in_words()} for always answering "
            f"{presenter.guess}."
        )
    said += presenter.whose_scores(results)
    for result in results:
        said += [f"{result.name}: {text}" for text in (*result.caveats, *result.warnings)]
    return said


def leave_out_report(results: Sequence[ExternalScores]) -> str:
    """Return the HTML page of leaving out each site."""
    curves = {
        result.name: result.curves[result.positive]
        for result in results
        if result.positive in result.curves
    }
    charts = curve_charts(results[0].task, curves)
    sections: list[Section] = [leave_out_table(results), Gallery("Curves", list(charts.values()))]
    conclusion = leave_out_conclusion(results)
    alarm = any(result.caveats for result in results)
    return render_page("Leaving out each site", f"{len(results)} runs", conclusion, sections, alarm)
