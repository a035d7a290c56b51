"""The files that sum a comparison up: its tables, its verdict, its figures and its report."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.analysis.charts import LineChart
from fedmeadow.analysis.comparison.columns import Columns, View, finish_cost
from fedmeadow.analysis.comparison.curves import comparison_charts
from fedmeadow.analysis.comparison.entries import Entry
from fedmeadow.analysis.comparison.paper import score_table, tuning_table
from fedmeadow.analysis.comparison.report import comparison_report
from fedmeadow.analysis.latex import as_latex
from fedmeadow.analysis.page import REPORT_FILE, render_figure
from fedmeadow.analysis.pdf import can_draw_pdf, render_pdf
from fedmeadow.analysis.ranking import Contender, judge
from fedmeadow.analysis.reports.record import Record
from fedmeadow.analysis.table_files import as_markdown, write_csv
from fedmeadow.common.notices import Notices
from fedmeadow.common.storage import Format, write_bytes, write_text
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.text import spell
from fedmeadow.experiments.comparison.choices import Choice
from fedmeadow.experiments.comparison.rows import (
    Row,
    check_rankable,
    earlier_rows,
    leave_out_other_coverage,
    leave_out_other_data,
    task_of,
)
from fedmeadow.server.events import Report, note_event, notice_event
from fedmeadow.server.store.metrics_log import scalars
from fedmeadow.server.store.provenance import code_digests

_CSV_FILE = "comparison.csv"
_VERDICT_FORMAT = Format("comparison", 1)
Lines = list[dict[str, Any]]  # of a CSV file


def write_comparison(
    folder: Path, named: Sequence[Row], report: Report, real: bool, view: View
) -> Lines:
    """Write the tables, the verdict and the report, and return the rows of comparison.csv.

    The rows that earlier commands left in the folder follow the `named` ones.
    """
    notices = Notices()
    rows = [*named, *earlier_rows(named, folder, real, notices)]
    if real:
        leave_out_other_data(rows, report)
    leave_out_other_coverage(rows, report)
    if notices:
        _keep_earlier_table(folder / _CSV_FILE, notices)
    for row in rows:
        _add_caveats(row, notices)
    task = task_of(rows)
    check_rankable(view.score, task)
    view.check(task)
    verdict = _verdict(rows, task, view)
    verdict["caveats"] = notices.texts()
    columns = Columns(presenter_of(task), verdict["score"], view)
    entries = _entries(columns, rows)
    table = [dict(entry.line) for entry in entries]
    papers = {"comparison": score_table(columns, entries), "tuning": tuning_table(entries)}
    charts = comparison_charts(columns, entries, verdict["split"])

    write_csv(folder / _CSV_FILE, table)
    # A varied value may be a path.
    write_text(folder / "comparison.json", json.dumps(verdict, indent=2, default=str) + "\n")
    for name, paper in papers.items():
        if paper:
            write_text(folder / f"{name}.md", as_markdown(paper))
            write_text(folder / f"{name}.tex", as_latex(paper, fits_page=True))
    shown = list(filter(None, papers.values()))
    write_text(folder / REPORT_FILE, comparison_report(entries, verdict, shown, charts))
    _write_details(folder, columns, rows, entries)
    _write_figures(folder / "figures", charts)
    for notice in notices:
        report(notice_event(notice))
    text = f"Wrote {folder / REPORT_FILE}, and its tables and figures beside it."
    if not can_draw_pdf():
        text += " For figures as PDF too: pip install 'fedmeadow[figures]'."
    report(note_event(text) | {"verdict": verdict})
    return table


def _keep_earlier_table(file: Path, notices: Notices) -> None:
    if file.exists():
        content = file.read_bytes()
        kept = file.with_stem(f"comparison-{zlib.crc32(content):08x}")
        write_bytes(kept, content)
        notices.caveat(f"The table as it was before is {kept.name}.")


def _verdict(rows: Sequence[Row], task: str, view: View) -> dict[str, Any]:
    """Return the content of comparison.json, but for its caveats."""
    contenders = [Contender(row.label, row.method, row.varied, row.summaries) for row in rows]
    choices = {row.label: row.choice for row in rows if row.choice}
    verdict = judge(contenders, task, view.score, tuned=bool(choices))
    tuned = [
        {"label": label, **choice.model_dump(exclude={"trials"})}
        for label, choice in choices.items()
    ]
    return {
        "format": _VERDICT_FORMAT.version,
        **verdict,
        "conclusion": [*verdict["conclusion"], *_on_edges(choices)],
        "tuned": tuned,
        "target": view.target,
        "columns": list(view.columns),
    }


def _on_edges(choices: Mapping[str, Choice]) -> Iterator[str]:
    """Yield a sentence for each end of a grid that is the best value for some row."""
    labels: dict[str, list[str]] = {}
    for label, choice in choices.items():
        for key, end in choice.edges.items():
            edge = f"{key}={spell(choice.values[key])} is the {end} of its grid"
            labels.setdefault(edge, []).append(label)
    for edge, rows in labels.items():
        yield f"{edge}, and the best for {', '.join(rows)}. A better one may lie past that edge."


def _entries(columns: Columns, rows: Sequence[Row]) -> list[Entry]:
    """Return each row with its runs' records, and with its line of comparison.csv."""
    keys = [key for row in rows for key in row.varied] + [key for row in rows for key in row.tuned]
    is_tuned = any(row.choice for row in rows)
    entries = []
    for row in rows:
        records = [run.record(summary) for run, summary in row.completed]
        settings = row.varied | row.tuned
        edges = list(row.choice.edges) if row.choice else []
        line: dict[str, Any] = {"method": row.method, **{key: settings.get(key) for key in keys}}
        if is_tuned:
            line["at_edge"] = " ".join(edges)
        line |= {"seeds": len(row.runs), "failed": len(row.failures)}
        line |= columns.summarise(records)
        entries.append(
            Entry(row.label, row.method, row.varied, line, records, row.failures, row.tuned, edges)
        )
    return entries


def _write_details(
    folder: Path, columns: Columns, rows: Sequence[Row], entries: Sequence[Entry]
) -> None:
    """Write a line for each run, for each of its rounds, for each phase, and for each trial."""
    files: dict[str, Lines] = {"seeds": [], "curves": [], "costs": [], "tuning": _trials(rows)}
    for row, entry in zip(rows, entries, strict=True):
        for seed, record in zip(sorted(row.runs), entry.records, strict=True):
            run: dict[str, Any] = {"row": row.label, "seed": seed}
            files["seeds"].append(run | columns.measure(record))
            files["curves"] += [run | point for point in _curve(record, task_of(rows))]
            phases = record.summary.cost.phases if record.summary.cost else {}
            for name, phase in phases.items():
                files["costs"].append(run | {"phase": name} | phase.model_dump())
    for name, lines in files.items():
        (folder / f"{name}.csv").unlink(missing_ok=True)
        if lines:
            write_csv(folder / f"{name}.csv", lines)


def _curve(record: Record, task: str) -> Iterator[dict[str, Any]]:
    """Yield a point for each round, and then one for the released model."""
    summary = record.summary
    logged = ("round", *scalars(task))
    for line in record.rounds:
        yield {key: line.get(key) for key in logged} | {"phase": "round"}
    finish = {key: summary.value(key) for key in logged} | {"round": summary.rounds + 1}
    yield finish | (finish_cost(summary) if summary.cost else {}) | {"phase": "finish"}


def _trials(rows: Sequence[Row]) -> Lines:
    keys = [key for row in rows for key in row.tuned]
    return [
        {"row": row.label, **{key: trial.values.get(key) for key in keys}}
        | {"chosen": trial.values == row.choice.values, "score": row.choice.score}
        | trial.model_dump(exclude={"values"})
        for row in rows
        if row.choice
        for trial in row.choice.trials
    ]


def _write_figures(folder: Path, charts: Mapping[str, LineChart]) -> None:
    for name, chart in charts.items():
        write_text(folder / f"{name}.svg", render_figure(chart))
        if can_draw_pdf():
            write_bytes(folder / f"{name}.pdf", render_pdf(chart))


def _add_caveats(row: Row, notices: Notices) -> None:
    has_outside_code = bool(row.runs and code_digests(row.experiment))
    for seed, (_, summary) in sorted(row.runs.items()):
        run = f"{row.label}, seed {seed}"
        for text in summary.caveats:
            notices.caveat(f"{run}: {text}")
        if has_outside_code and not summary.inputs:
            notices.caveat(
                f"{run}: It does not record its code, so a change to that would not be noticed."
            )
