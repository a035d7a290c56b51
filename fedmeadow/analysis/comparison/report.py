"""The report of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedmeadow.analysis.charts import LineChart
from fedmeadow.analysis.comparison.columns import cell_of, filled, score_of
from fedmeadow.analysis.comparison.entries import Entry
from fedmeadow.analysis.page import Gallery, Section, Sources, listing, render_page
from fedmeadow.common.tasks.figures import MOST_ROWS, Cell, Figure, Table, units_of
from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.scoring import Score
from fedmeadow.common.tasks.summary import mean_of
from fedmeadow.common.text import size_in_words


def comparison_report(
    entries: Sequence[Entry],
    verdict: Mapping[str, Any],
    tables: Sequence[Table],
    charts: Mapping[str, LineChart],
) -> str:
    """Return a comparison's report.html, which begins with the `tables` for a paper.

    `verdict` is the content of comparison.json.
    """
    presenter = presenter_of(verdict["task"])
    failures = [failure for entry in entries for failure in entry.failures]
    conclusion = [*verdict["caveats"], *verdict["conclusion"]]
    if failures:
        conclusion.append(f"{len(failures)} of the runs failed.")
    sections: list[Section] = [
        *tables,
        Gallery("Learning", list(charts.values())),
        _all_scores(presenter, entries, verdict["score"]),
        *_side_by_side(entries, verdict["score"]),
        listing("Failures", failures, "Every run was completed."),
        Sources(
            "The experiments",
            {entry.label: entry.records[0].config for entry in entries if entry.records},
            "The first seed of each. Every run's own report is METHOD/seed-N/report.html.",
        ),
    ]
    subtitle = f"{sum(len(entry.records) for entry in entries)} runs"
    alarm = bool(failures or verdict["caveats"])
    return render_page("Comparison", subtitle, conclusion, sections, alarm)


def _all_scores(presenter: Presenter, entries: Sequence[Entry], ranked_by: str) -> Table:
    names = filled([ranked_by, *presenter.comparison_columns()], [entry.line for entry in entries])
    rows = []
    for entry in entries:
        costs = [record.summary.cost for record in entry.records if record.summary.cost]
        seconds = mean_of(cost.seconds for cost in costs)
        memory = mean_of(cost.peak_memory_bytes for cost in costs)
        row: list[Cell] = [entry.label, entry.line["seeds"]]
        row += [cell_of(presenter, name, entry.line) for name in names]
        row.append("n/a" if seconds is None else round(seconds))
        row.append("n/a" if memory is None else size_in_words(memory))
        rows.append(row)
    scores = [score_of(presenter, name) for name in names]
    aside = (
        f"Mean ± standard deviation over the seeds. {units_of(scores)} Further down, a method "
        "without a global model is shown by its personal ones."
    )
    headings = ["Method", "Seeds", *(score.title for score in scores), "Seconds", "Peak memory"]
    return Table("All scores", headings, rows, aside, has_bars=True)


def _side_by_side(entries: Sequence[Entry], ranked_by: str) -> Iterator[Table]:
    """Yield tables with a row for each class, client or domain, and a column for each entry."""
    # By table, then by row, then by entry: each seed's value.
    tables: dict[tuple[str, Score], dict[str, list[list[float | None]]]] = {}
    for place, entry in enumerate(entries):
        for record in entry.records:
            presenter = presenter_of(record.summary.task)
            for title, score, values in presenter.breakdowns(record.summary, ranked_by):
                by_name = tables.setdefault((title, score), {})
                for name, value in values.items():
                    by_name.setdefault(name, [[] for _ in entries])[place].append(value)
    for (title, score), by_name in tables.items():
        means = {name: list(map(mean_of, cells)) for name, cells in by_name.items()}
        if all(mean is None for row in means.values() for mean in row):
            continue
        rows: list[list[Cell]] = [
            [name, *(Figure(score, mean) for mean in row)] for name, row in means.items()
        ]
        labels = [entry.label for entry in entries]
        yield Table(title, ["", *labels], rows[:MOST_ROWS], has_bars=True)
