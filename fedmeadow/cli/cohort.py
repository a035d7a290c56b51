"""`fedmeadow describe`, and the short version of its table."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmeadow import api
from fedmeadow.analysis.page import REPORT_FILE
from fedmeadow.cli.progress import call_with_progress
from fedmeadow.cli.results import align
from fedmeadow.cli.shared import Address, Federation, File, Insecure, Overrides, SuperLink
from fedmeadow.cli.terminal import show_lines
from fedmeadow.common.text import escape_controls, some

commands = typer.Typer()

_MOST_SITES = 4  # as many as fit a line
_MOST_ROWS = 16
Folder = Annotated[Path | None, typer.Option(help="A new or empty folder. Default: runs/TIME.")]


@commands.command()
def describe(
    context: typer.Context,
    file: File = None,
    overrides: Overrides = None,
    out: Folder = None,
    superlink: SuperLink = None,
    federation: Federation = None,
    address: Address = None,
    insecure: Insecure = False,
) -> None:
    """Describe the cohort by site before any training, and draft data.columns."""
    show_lines(format_cohort(call_with_progress(api.describe, context.params)))


def format_cohort(cohort: Mapping[str, Any]) -> str:
    """Return the disagreements, the start of the table, and where the whole of it is."""
    from fedmeadow.analysis.cohort.cells import Cell
    from fedmeadow.analysis.cohort.cohort_page import FOOTNOTES, cell_in_words

    rows: dict[str, list[str]] = {}
    for record in cohort["table"]:
        statistic = record["value"] if record["statistic"] == "count" else record["statistic"]
        name = ": ".join(filter(None, (record["variable"], statistic)))
        cell = Cell(**{field.name: record[field.name] for field in fields(Cell)})
        rows.setdefault(name, []).append(cell_in_words(cell))
    sites = [record["site"] for record in cohort["table"][: len(next(iter(rows.values())))]]
    columns = len(sites) if len(sites) <= 1 + _MOST_SITES else 1
    table = [[name, *cells[:columns]] for name, cells in rows.items() if cells[0] != "0"]
    text = align([["", *sites[:columns]], *table[:_MOST_ROWS]])
    rest = f"{len(table) - _MOST_ROWS:,} more rows are" if len(table) > _MOST_ROWS else "It is"
    closing = [
        *(f"{sign} {meaning}" for sign, meaning in FOOTNOTES.items() if sign in text),
        *(f"Left out, since {why}: {some(names)}." for why, names in cohort["left_out"].items()),
        *cohort["omissions"],
        f"The figures are rounded. {rest} in {Path(cohort['out']) / REPORT_FILE}",
    ]
    opening = [f"To settle: {text}" for text in cohort["disagreements"]]
    return "\n".join([*map(escape_controls, opening), text, *map(escape_controls, closing)])
