"""The report of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedmeadow.analysis.charts import LineChart, axis_of, line_chart
from fedmeadow.analysis.page import Gallery, Section, Sources, listing, render_page
from fedmeadow.analysis.reports.record import Record
from fedmeadow.common.tasks.figures import MOST_ROWS, Cell, Figure, Table, heading, units_of
from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.scoring import Score
from fedmeadow.common.tasks.summary import mean_of
from fedmeadow.common.text import size_in_words

Line = Mapping[str, Any]  # of comparison.csv


@dataclass(frozen=True)
class Entry:
    """A row of the comparison, with its completed runs."""

    label: str
    line: Line
    records: Sequence[Record]
    failures: Sequence[str]

    def mean(self, key: str) -> float:
        """Return the sum of one value of the metrics over the rounds, as a mean over the seeds."""
        return mean_of(record.total(key) for record in self.records) or 0.0

    def curves(self, key: str, factor: float) -> dict[int, list[float]]:
        """Return each seed's value, by round. The released model's stands after the last."""
        curves = [record.curve(key, factor) for record in self.records]
        for curve, record in zip(curves, self.records, strict=True):
            released = record.summary.value(key)
            if released is not None:
                curve[record.summary.rounds + 1] = factor * released
        shared = set.intersection(*map(set, curves)) if curves else set()
        return {number: [curve[number] for curve in curves] for number in sorted(shared)}


def column_figures(presenter: Presenter, lines: Sequence[Line]) -> dict[str, list[Figure]]:
    """Return each line's mean and deviation, for each column of scores that has any value."""
    columns = {}
    for name, path in presenter.comparison_columns().items():
        # All other columns are means, spreads or extremes of the basic score.
        score = presenter.scores.get(path.rpartition(".")[2], presenter.basic)
        figures = [
            Figure(score, line.get(f"{name}_mean"), deviation=line.get(f"{name}_std"))
            for line in lines
        ]
        if any(figure.value is not None for figure in figures):
            columns[name] = figures
    return columns


def comparison_report(entries: Sequence[Entry], verdict: Mapping[str, Any]) -> str:
    """Return a comparison's report.html. `verdict` is the content of comparison.json."""
    presenter = presenter_of(verdict["task"])
    failures = [failure for entry in entries for failure in entry.failures]
    conclusion = [*verdict["caveats"], *verdict["conclusion"]]
    if failures:
        conclusion.append(f"{len(failures)} of the runs failed.")
    sections: list[Section] = [
        _score_table(presenter, entries, verdict["score"]),
        Gallery("Learning", list(comparison_charts(entries, verdict).values())),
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


def comparison_charts(entries: Sequence[Entry], verdict: Mapping[str, Any]) -> dict[str, LineChart]:
    """Return the charts by the names of their files. A band spans the lowest and highest seed."""
    score = presenter_of(verdict["task"]).followed(verdict["score"])
    split = verdict["split"]
    factor, unit = axis_of(score)
    title = f"{split.capitalize()} {score.title}{unit}. The last step is the finish"
    key = score.key if split == "test" else f"{split}_{score.key}"
    charts = {
        "learning": _chart(entries, title, key, factor),
        "loss": _chart(entries, "Training loss", "train_loss", 1),
    }
    return {name: chart for name, chart in charts.items() if chart}


def _chart(entries: Sequence[Entry], title: str, key: str, factor: float) -> LineChart | None:
    means = {}
    ranges = {}
    for entry in entries:
        by_round = entry.curves(key, factor).items()
        means[entry.label] = {number: fmean(seeds) for number, seeds in by_round}
        ranges[entry.label] = {number: (min(seeds), max(seeds)) for number, seeds in by_round}
    return line_chart(title, means, ranges=ranges)


def _score_table(presenter: Presenter, entries: Sequence[Entry], ranked_by: str) -> Table:
    columns = column_figures(presenter, [entry.line for entry in entries])
    names = sorted(columns, key=lambda name: name != ranked_by)
    rows = []
    for place, entry in enumerate(entries):
        row: list[Cell] = [entry.label, entry.line["seeds"]]
        row += [columns[name][place] for name in names]
        row.append(round(entry.mean("seconds")))
        row.append(size_in_words(entry.mean("bytes_up") + entry.mean("bytes_down")))
        rows.append(row)
    known = {key: heading(score) for key, score in presenter.scores.items()}
    titles = [known.get(name, name.replace("_", " ").capitalize()) for name in names]
    units = units_of(figures[0].score for figures in columns.values())
    aside = (
        f"Mean ± standard deviation over the seeds. {units} Seconds and traffic are those of the "
        "rounds, without the finishes. Further down, a method without a global model is shown by "
        "its personal ones."
    )
    headings = ["Method", "Seeds", *titles, "Seconds", "Traffic"]
    return Table("Scores", headings, rows, aside, has_bars=True)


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
