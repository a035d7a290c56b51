"""A table as text for a terminal, CSV, Markdown and LaTeX. Names stay text in each."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.analysis.latex import as_latex
from fedmeadow.common.storage import write_text
from fedmeadow.common.tasks.figures import Cell, Figure, Table
from fedmeadow.common.text import csv_line, escape_controls


def table_files(table: Table) -> dict[str, str]:
    """Return the table as CSV, Markdown and LaTeX, by the names of those files."""
    return {
        f"{table.name}.csv": as_csv(table),
        f"{table.name}.md": as_markdown(table),
        f"{table.name}.tex": as_latex(table),
    }


def write_csv(path: Path, table: Sequence[Mapping[str, Any]]) -> None:
    """Write rows that all have the same keys, with those as the headings."""
    lines: list[Iterable[Any]] = [table[0], *(line.values() for line in table)]
    write_text(path, "".join(f"{csv_line(line)}\n" for line in lines))


def as_text(table: Table) -> list[list[str]]:
    """Return the headings and then each row, as cells that are safe for a terminal."""
    return [[escape_controls(str(cell)) for cell in row] for row in (table.columns, *table.rows)]


def as_csv(table: Table) -> str:
    """Return CSV. Scores are unrounded, with the ends of their intervals in two more columns."""
    header: list[str] = []
    for name, *cells in zip(table.columns, *table.rows, strict=True):
        header.append(name)
        if any(isinstance(cell, Figure) for cell in cells):
            header += [f"{name}, low", f"{name}, high"]
    rows = [[value for cell in row for value in _values(cell)] for row in table.rows]
    return "\n".join([csv_line(header), *map(csv_line, rows)]) + "\n"


def as_markdown(table: Table) -> str:
    """Return a Markdown table, with its caption below."""
    header, *rows = ([_markdown_cell(cell) for cell in row] for row in (table.columns, *table.rows))
    rule = ["---", *("--:" for _ in header[1:])]
    text = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
    return f"{text}\n{markdown_text(table.caption)}\n" if table.caption else text


def markdown_text(text: str) -> str:
    """Return a text in which Markdown finds no markup and no link."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=/)|(?<=www)\.", r"\\\g<0>", escape_controls(text))


def _markdown_cell(cell: Cell) -> str:
    if not isinstance(cell, Figure):
        return markdown_text(str(cell))
    return f"**{cell}**" if cell.is_best else str(cell)


def _values(cell: Cell) -> list[object]:
    if not isinstance(cell, Figure):
        return [cell]
    low, high = cell.interval or (None, None)
    return [cell.value, low, high]
