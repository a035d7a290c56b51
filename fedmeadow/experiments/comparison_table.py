"""A comparison's rows as means and spreads, as CSV and as a report."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedmeadow.analysis.figure_file import figure_file
from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.analysis.ranking import Contender, judge
from fedmeadow.analysis.reports.comparison_report import Entry, comparison_charts, comparison_report
from fedmeadow.analysis.score_tables import heading
from fedmeadow.analysis.tables import Cell, Figure, Table
from fedmeadow.analysis.verdict import whose_scores
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.storage import Format, write_bytes, write_text
from fedmeadow.common.tasks.classification.lead import TITLES
from fedmeadow.common.text import csv_line
from fedmeadow.experiments.comparable import leave_out_other_coverage, leave_out_other_data
from fedmeadow.experiments.comparison import Row
from fedmeadow.experiments.earlier_rows import earlier_rows
from fedmeadow.server.events import SCALARS, Report
from fedmeadow.server.store.provenance import code_digests

_CSV_FILE = "comparison.csv"
_VERDICT_FORMAT = Format("comparison", 1)

# Column names, and where each score stands in summary.json.
SCORES = {
    "accuracy": "accuracy",
    "many": "groups.many",
    "medium": "groups.medium",
    "few": "groups.few",
    "personal": "personal_accuracy",
    "client_mean": "fairness.mean",
    "client_spread": "fairness.std",
    "worst_client": "fairness.min",
    "domains": "domain_fairness.mean",
    "domain_spread": "domain_fairness.std",
    "worst_domain": "domain_fairness.min",
    "validation": "validation_accuracy",
    "validation_balanced": "validation_balanced_accuracy",
    "validation_personal": "personal_validation_accuracy",
    "validation_domain_spread": "validation_domain_fairness.std",
    "validation_worst_domain": "validation_domain_fairness.min",
    **{key: key for key in ("balanced_accuracy", "auroc", "auprc", "sensitivity", "specificity")},
    "personal_balanced": "personal.balanced_accuracy",
    "personal_sensitivity": "personal.sensitivity",
    "validation_auroc": "validation.auroc",
    "validation_auprc": "validation.auprc",
}


def tabulate(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """For each score its mean over the seeds, and the sample standard deviation from two up."""
    keys = dict.fromkeys(key for row in rows for key in row.varied)
    table = []
    for row in rows:
        line: dict[str, Any] = {"method": row.method, **{key: row.varied.get(key) for key in keys}}
        line |= {"seeds": len(row.runs), "failed": len(row.failures)}
        summaries = [flatten(summary) for _, summary in row.completed]
        for name, key in SCORES.items():
            scores = [summary[key] for summary in summaries if summary.get(key) is not None]
            line[f"{name}_mean"] = fmean(scores) if scores else None
            line[f"{name}_std"] = stdev(scores) if len(scores) > 1 else None
        table.append(line)
    return table


def write_csv(path: Path, table: Sequence[Mapping[str, Any]]) -> None:
    lines: list[Iterable[Any]] = [table[0], *(line.values() for line in table)]
    write_text(path, "".join(f"{csv_line(line)}\n" for line in lines))


def write_comparison(
    folder: Path, named: Sequence[Row], report: Report, real: bool = False, score: str | None = None
) -> list[dict[str, Any]]:
    """The table, the verdict and the report, with the rows that earlier commands left there."""
    earlier, apart = earlier_rows(named, folder, real)
    rows = [*named, *earlier]
    if real:
        leave_out_other_data(rows, report)
    leave_out_other_coverage(rows, report)
    if apart and (file := folder / _CSV_FILE).exists():
        content = file.read_bytes()
        kept = file.with_stem(f"comparison-{zlib.crc32(content):08x}")
        write_bytes(kept, content)
        apart.append(f"The table as it was before is {kept.name}.")
    table = tabulate(rows)
    entries = [
        Entry(row.label, line, [run.record(s) for run, s in row.completed], row.failures)
        for row, line in zip(rows, table, strict=True)
    ]
    caveats = [*apart, *(caveat for row in rows for caveat in _caveats(row))]
    write_csv(folder / _CSV_FILE, table)
    contenders = [
        Contender(row.label, row.method, row.varied, entry.records)
        for row, entry in zip(rows, entries, strict=True)
    ]
    verdict = {"format": _VERDICT_FORMAT.version, **judge(contenders, score), "caveats": caveats}
    write_text(folder / "comparison.json", json.dumps(verdict, indent=2) + "\n")
    write_text(folder / REPORT_FILE, comparison_report(entries, verdict, caveats))
    _write_for_a_paper(folder, rows, entries, verdict)
    for text in caveats:
        report({"event": "note", "text": text})
    text = f"Wrote {folder / REPORT_FILE}, and its tables and figures beside it."
    report({"event": "note", "text": text, "verdict": verdict})
    return table


def _write_for_a_paper(
    folder: Path, rows: Sequence[Row], entries: Sequence[Entry], verdict: Mapping[str, Any]
) -> None:
    keys = list(dict.fromkeys([verdict["score"], *(key for key in SCORES if key in TITLES)]))
    lines: list[list[Cell]] = [
        [one.label, one.line["seeds"]]
        + [Figure(k, one.line[f"{k}_mean"], deviation=one.line[f"{k}_std"]) for k in keys]
        for one in entries
    ]
    aside = "Mean ± standard deviation over seeds. Percent, but for AUROC and average precision."
    summaries = (record.summary for entry in entries for record in entry.records)
    aside = " ".join([aside, *whose_scores(summaries)])
    table = Table("", "Test scores", ["Method", "Seeds", *map(heading, keys)], lines, aside)
    write_text(folder / "comparison.md", table.markdown())
    write_text(folder / "comparison.tex", table.latex())
    for name, chart in comparison_charts(entries, verdict).items():
        write_text(folder / "figures" / f"{name}.svg", figure_file(chart))
    seeds = []
    curves = []
    for row, entry in zip(rows, entries, strict=True):
        for seed, record in zip(sorted(row.runs), entry.records, strict=True):
            run = {"row": row.label, "seed": seed}
            scores = flatten(record.summary)
            seeds.append(run | {name: scores.get(key) for name, key in SCORES.items()})
            curves += [
                run | {k: line.get(k) for k in ("round", *SCALARS)} for line in record.rounds
            ]
    for name, own in (("seeds.csv", seeds), ("curves.csv", curves)):
        (folder / name).unlink(missing_ok=True)
        if own:
            write_csv(folder / name, own)


def _caveats(row: Row) -> Iterator[str]:
    outside = bool(row.runs) and bool(code_digests(row.jobs[0].experiment))
    for seed, (_, summary) in sorted(row.runs.items()):
        own = list(summary.get("caveats", ()))
        if outside and not summary.get("inputs"):
            own.append("It does not record its code, so a change to that would not be noticed.")
        yield from (f"{row.label}, seed {seed}: {text}" for text in own)
