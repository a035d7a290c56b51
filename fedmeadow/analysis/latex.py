"""A table as LaTeX, which needs only the package booktabs. Names stay text."""

import re
from collections.abc import Sequence
from itertools import groupby

from fedmeadow.common.tasks.figures import Cell, Figure, Table
from fedmeadow.common.text import escape_controls

# In points: the text of the class `article`, a letter or a digit in \small, and a column's margins.
_PAGE = 345
_LETTER = 5
_MARGINS = 12
_LINES_OF_A_PAGE = 40
_LINES_AROUND_A_BLOCK = 4


def as_latex(table: Table, fits_page: bool = False) -> str:
    """Return a LaTeX table with a caption.

    With `fits_page`, the columns for which a page is too narrow go on in further blocks below,
    and those for which it is too short in further tables.
    """
    caption = _text(f"{table.title}. {table.caption}".strip())
    blocks = _blocks(table) if fits_page else [list(range(1, len(table.columns)))]
    tabulars = [_tabular(table, [0, *places]) for places in blocks]
    together = max(_LINES_OF_A_PAGE // (len(table.rows) + _LINES_AROUND_A_BLOCK), 1)
    lines = [r"% Needs \usepackage{booktabs}."]
    for first in range(0, len(tabulars), together):
        lines += [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_text(table.title) + ', continued.' if first else caption}}}",
            r"\smallskip",
            "\n\\par\\medskip\n".join(tabulars[first : first + together]),
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def _tabular(table: Table, places: Sequence[int]) -> str:
    """Return the table's columns at these places."""
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(places) - 1)}}}", r"\toprule"]
    if any(table.groups):
        spans = []
        rules = []
        first = 1
        for group, members in groupby(table.groups[place] for place in places):
            count = len(list(members))
            spans.append(rf"\multicolumn{{{count}}}{{c}}{{{_text(group)}}}")
            if group:
                rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
            first += count
        lines += [_line(spans), " ".join(rules)]
    lines += [_line([_text(_subheading(table, place)) for place in places]), r"\midrule"]
    lines += [_line([_cell(row[place]) for place in places]) for row in table.rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _blocks(table: Table) -> list[list[int]]:
    """Divide the columns after the first into blocks that fit a page. A group is kept whole."""
    widths = [_width(table, place) for place in range(len(table.columns))]
    room = _PAGE - widths[0]
    groups = table.groups if any(table.groups) else table.columns
    blocks: list[list[int]] = [[]]
    for _, members in groupby(range(1, len(widths)), key=lambda place: groups[place]):
        places = list(members)
        fits = sum(widths[place] for place in places) <= room
        pieces = [places] if fits else [[place] for place in places]
        for piece in pieces:
            if blocks[-1] and sum(widths[place] for place in blocks[-1] + piece) > room:
                blocks.append([])
            blocks[-1] += piece
    return blocks


def _width(table: Table, place: int) -> float:
    letters = [len(_subheading(table, place)), *(len(str(row[place])) for row in table.rows)]
    group = table.groups[place] if table.groups else ""
    above = len(group) / table.groups.count(group) if group else 0
    return _LETTER * max(*letters, above) + _MARGINS


def _subheading(table: Table, place: int) -> str:
    heading = table.columns[place]
    return heading.removeprefix(f"{table.groups[place]}, ") if table.groups else heading


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(cell: Cell) -> str:
    text = _text(str(cell))
    return rf"\textbf{{{text}}}" if isinstance(cell, Figure) and cell.is_best else text


def _text(text: str) -> str:
    from pylatexenc.latexencode import unicode_to_latex  # its tables would slow down `--help`

    escaped: str = unicode_to_latex(
        escape_controls(text),
        replacement_latex_protection="braces-after-macro",
        unknown_char_warning=False,
    )
    # After a row's end these would be its options, and the default font has a dash for a bar.
    return re.sub(r"[\[\]*]", r"{\g<0>}", escaped).replace("|", r"\textbar{}")
