"""Writes the description of a cohort."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from fedmeadow.analysis.cohort.cells import Cell, accounts_of, size_rows, variable_rows
from fedmeadow.analysis.cohort.cohort_page import cohort_page
from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.common.cohort.figures import Cohort
from fedmeadow.common.storage import write_text
from fedmeadow.common.text import csv_line

TABLE_FILE = "cohort.csv"
DRAFT_FILE = "columns.toml"
_HEADINGS = ["variable", "unit", "statistic", "value", "site", *(f.name for f in fields(Cell))]


def cohort_records(cohort: Cohort) -> list[dict[str, Any]]:
    """Return a record for each cell of the table."""
    sites = [name for name, _ in accounts_of(cohort)]
    rows = [*size_rows(cohort), *(row for rows in variable_rows(cohort) for row in rows)]
    records = []
    for row in rows:
        for site, cell in zip(sites, row.cells, strict=True):
            values = (row.variable, row.unit, row.statistic, row.value, site)
            records.append(dict(zip(_HEADINGS, values, strict=False)) | asdict(cell))
    return records


def write_cohort(cohort: Cohort, folder: Path) -> None:
    """Write the table as CSV, and then the page."""
    lines = [_HEADINGS, *(record.values() for record in cohort_records(cohort))]
    write_text(folder / TABLE_FILE, "".join(f"{csv_line(line)}\n" for line in lines))
    write_text(folder / REPORT_FILE, cohort_page(cohort))
