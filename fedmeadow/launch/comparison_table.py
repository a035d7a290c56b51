"""A comparison's rows as means and spreads, as CSV and as a report."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedmeadow.analysis.comparison_report import Entry, comparison_report
from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.common.config import flatten
from fedmeadow.common.storage import write_text
from fedmeadow.common.text import csv_line
from fedmeadow.launch.comparison import Row

# Column names, and where each score stands in summary.json.
SCORES = {
    "accuracy": "accuracy",
    "many": "groups.many",
    "medium": "groups.medium",
    "few": "groups.few",
    "personal": "personal_accuracy",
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
}


def tabulate(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """For each score its mean over the seeds, and the sample standard deviation from two up."""
    keys = dict.fromkeys(key for row in rows for key in row.varied)
    table = []
    for row in rows:
        line: dict[str, Any] = {"method": row.method, **{key: row.varied.get(key) for key in keys}}
        line |= {"seeds": len(row.summaries), "failed": len(row.failures)}
        summaries = [flatten(summary) for summary in row.summaries]
        for name, key in SCORES.items():
            scores = [summary[key] for summary in summaries if summary.get(key) is not None]
            line[f"{name}_mean"] = fmean(scores) if scores else None
            line[f"{name}_std"] = stdev(scores) if len(scores) > 1 else None
        table.append(line)
    return table


def write_csv(path: Path, table: Sequence[Mapping[str, Any]]) -> None:
    lines: list[Iterable[Any]] = [table[0], *(line.values() for line in table)]
    write_text(path, "".join(f"{csv_line(line)}\n" for line in lines))


def write_report(folder: Path, rows: Sequence[Row], table: Sequence[Mapping[str, Any]]) -> Path:
    entries = []
    for row, line in zip(rows, table, strict=True):
        runs = [(job.folder, job.folder.completed_summary()) for job in row.jobs]
        records = [run.record(summary) for run, summary in runs if summary]
        entries.append(Entry(row.label, line, records, row.failures))
    write_text(folder / REPORT_FILE, comparison_report(entries))
    return folder / REPORT_FILE
