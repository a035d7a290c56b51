"""A comparison's rows as means and spreads, as CSV and as a report."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedmeadow.analysis.comparison.report import (
    Entry,
    column_figures,
    comparison_charts,
    comparison_report,
)
from fedmeadow.analysis.page import REPORT_FILE, render_figure
from fedmeadow.analysis.ranking import Contender, judge
from fedmeadow.analysis.table_files import as_latex, as_markdown, write_csv
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.notices import Notices
from fedmeadow.common.storage import Format, write_bytes, write_text
from fedmeadow.common.tasks.figures import Table, heading, units_of
from fedmeadow.common.tasks.presenting import Presenter
from fedmeadow.common.tasks.registry import DEFAULT_TASK, TASKS, presenter_of
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.experiments.comparison.rows import (
    Row,
    earlier_rows,
    leave_out_other_coverage,
    leave_out_other_data,
)
from fedmeadow.server.events import Report, note_event, notice_event
from fedmeadow.server.store.metrics_log import scalars
from fedmeadow.server.store.provenance import code_digests

_CSV_FILE = "comparison.csv"
_VERDICT_FORMAT = Format("comparison", 1)


def check_rankable(score: str | None, task: str) -> None:
    """Raise InputError unless rows of this task, or of any if it is "auto", rank by `score`."""
    if score is None:
        return
    tasks = [task] if task in TASKS else TASKS
    rankable = list(dict.fromkeys(key for name in tasks for key in presenter_of(name).rankable))
    if score not in rankable:
        raise InputError(f"Rows cannot be ranked by '{score}'. {suggest(score, rankable)}")


def write_comparison(
    folder: Path, named: Sequence[Row], report: Report, real: bool, score: str | None
) -> list[dict[str, Any]]:
    """Write the table, the verdict and the report, and return the table's rows.

    The rows that earlier commands left in the folder follow the `named` ones.
    """
    notices = Notices()
    rows = [*named, *earlier_rows(named, folder, real, notices)]
    if real:
        leave_out_other_data(rows, report)
    leave_out_other_coverage(rows, report)
    csv_file = folder / _CSV_FILE
    if notices and csv_file.exists():
        content = csv_file.read_bytes()
        kept = csv_file.with_stem(f"comparison-{zlib.crc32(content):08x}")
        write_bytes(kept, content)
        notices.caveat(f"The table as it was before is {kept.name}.")
    for row in rows:
        _add_caveats(row, notices)
    task = _task_of(rows)
    check_rankable(score, task)
    presenter = presenter_of(task)
    table = _tabulate(presenter, rows)
    entries = [
        Entry(row.label, line, [run.record(ended) for run, ended in row.completed], row.failures)
        for row, line in zip(rows, table, strict=True)
    ]
    contenders = [Contender(row.label, row.method, row.varied, row.summaries) for row in rows]
    verdict = {
        "format": _VERDICT_FORMAT.version,
        **judge(contenders, task, score),
        "caveats": notices.texts(),
    }
    write_csv(csv_file, table)
    write_text(folder / "comparison.json", json.dumps(verdict, indent=2) + "\n")
    write_text(folder / REPORT_FILE, comparison_report(entries, verdict))
    paper = _paper_table(presenter, entries, verdict["score"])
    write_text(folder / "comparison.md", as_markdown(paper))
    write_text(folder / "comparison.tex", as_latex(paper))
    for name, chart in comparison_charts(entries, verdict).items():
        write_text(folder / "figures" / f"{name}.svg", render_figure(chart))
    _write_by_seed(folder, task, rows, entries)
    for notice in notices:
        report(notice_event(notice))
    text = f"Wrote {folder / REPORT_FILE}, and its tables and figures beside it."
    report(note_event(text) | {"verdict": verdict})
    return table


def _task_of(rows: Sequence[Row]) -> str:
    """Return the runs' task. Where varied data gives several, the less usual one is taken."""
    tasks = [summary.task for row in rows for summary in row.summaries]
    tasks = tasks or [rows[0].jobs[0].experiment.data.task]
    return next((task for task in tasks if task in TASKS and task != DEFAULT_TASK), DEFAULT_TASK)


def _columns_of(presenter: Presenter, summary: Summary) -> dict[str, float | None]:
    """Return one run's value for each of the comparison's columns of scores."""
    by_path = flatten(summary.to_json())
    return {name: by_path.get(path) for name, path in presenter.comparison_columns().items()}


def _tabulate(presenter: Presenter, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Return each score's mean over the seeds, and from two up its sample standard deviation."""
    keys = dict.fromkeys(key for row in rows for key in row.varied)
    table = []
    for row in rows:
        line: dict[str, Any] = {"method": row.method, **{key: row.varied.get(key) for key in keys}}
        line |= {"seeds": len(row.runs), "failed": len(row.failures)}
        by_seed = [_columns_of(presenter, summary) for summary in row.summaries]
        for name in presenter.comparison_columns():
            values = [columns[name] for columns in by_seed]
            known = [value for value in values if value is not None]
            line[f"{name}_mean"] = fmean(known) if known else None
            line[f"{name}_std"] = stdev(known) if len(known) > 1 else None
        table.append(line)
    return table


def _paper_table(presenter: Presenter, entries: Sequence[Entry], ranked_by: str) -> Table:
    keys = dict.fromkeys([ranked_by, *presenter.comparison_columns()])
    columns = column_figures(presenter, [entry.line for entry in entries])
    scores = [presenter.scores[key] for key in keys if key in presenter.scores and key in columns]
    rows = [
        [entry.label, entry.line["seeds"], *(columns[score.key][place] for score in scores)]
        for place, entry in enumerate(entries)
    ]
    summaries = [record.summary for entry in entries for record in entry.records]
    said = ["Mean ± standard deviation over seeds.", units_of(scores)]
    aside = " ".join([*said, *presenter.whose_scores(summaries)])
    return Table("Test scores", ["Method", "Seeds", *map(heading, scores)], rows, aside)


def _write_by_seed(folder: Path, task: str, rows: Sequence[Row], entries: Sequence[Entry]) -> None:
    """Write each run's scores to seeds.csv, and its rounds to curves.csv."""
    logged = ("round", *scalars(task))
    seeds = []
    curves = []
    for row, entry in zip(rows, entries, strict=True):
        for seed, record in zip(sorted(row.runs), entry.records, strict=True):
            run: dict[str, Any] = {"row": row.label, "seed": seed}
            seeds.append(run | _columns_of(presenter_of(task), record.summary))
            curves += [run | {key: line.get(key) for key in logged} for line in record.rounds]
    for name, lines in (("seeds.csv", seeds), ("curves.csv", curves)):
        (folder / name).unlink(missing_ok=True)
        if lines:
            write_csv(folder / name, lines)


def _add_caveats(row: Row, notices: Notices) -> None:
    has_outside_code = bool(row.runs and code_digests(row.jobs[0].experiment))
    for seed, (_, summary) in sorted(row.runs.items()):
        run = f"{row.label}, seed {seed}"
        for text in summary.caveats:
            notices.caveat(f"{run}: {text}")
        if has_outside_code and not summary.inputs:
            notices.caveat(
                f"{run}: It does not record its code, so a change to that would not be noticed."
            )
