"""A table of scores, as text for a terminal, CSV, Markdown and LaTeX. Names stay text in each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fedmeadow.common.text import csv_line, escape_controls

_FRACTIONS = ("auroc", "auprc", "brier")  # these are read as fractions, and all others as percent
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",  # after a row's end, these would be its options
}


@dataclass(frozen=True)
class Figure:
    key: str
    value: float | None
    interval: Sequence[float] | None = None
    deviation: float | None = None  # over seeds
    why_none: str = ""
    signed: bool = False

    @classmethod
    def of(cls, scores: Mapping[str, Any] | None, key: str, signed: bool = False) -> Self:
        scores = scores or {}
        interval = scores.get("intervals", {}).get(key)
        why = scores.get("undefined", {}).get(key)
        return cls(key, scores.get(key), interval, None, why or "", signed)

    @property
    def number(self) -> str:
        return "n/a" if self.value is None else self._spell(self.value)

    @property
    def range(self) -> str:
        if self.interval:
            return f"[{', '.join(map(self._spell, self.interval))}]"
        return "" if self.deviation is None else f"± {self._spell(self.deviation)}"

    @property
    def unit(self) -> str:
        return "" if self.key in _FRACTIONS or self.value is None else " %"

    def __str__(self) -> str:
        return f"{self.number} {self.range}".strip()

    def in_words(self) -> str:
        reach = " to ".join(map(self._spell, self.interval or ()))
        return f"{self.number}{self.unit}" + (f" (95 % interval {reach})" if reach else "")

    def _spell(self, value: float) -> str:
        sign = "+" * self.signed
        return f"{value:{sign}.3f}" if self.key in _FRACTIONS else f"{100 * value:{sign}.1f}"


Cell = str | int | Figure


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    aside: str = ""

    @property
    def reasons(self) -> list[str]:
        """Why each score that is missing is undefined."""
        undefined = (
            f"{row[0]}: {cell.why_none}."
            for row in self.rows
            for cell in row
            if isinstance(cell, Figure) and cell.why_none
        )
        return list(dict.fromkeys(undefined))

    def lines(self) -> list[list[str]]:
        return [[escape_controls(str(cell)) for cell in row] for row in (self.columns, *self.rows)]

    def csv(self) -> str:
        """Scores are whole fractions, with the ends of their intervals in columns of their own."""
        header: list[str] = []
        for name, *cells in zip(self.columns, *self.rows, strict=True):
            is_score = any(isinstance(cell, Figure) for cell in cells)
            header += [name, f"{name}, low", f"{name}, high"] if is_score else [name]
        rows = [[value for cell in row for value in _values(cell)] for row in self.rows]
        return "".join(f"{line}\n" for line in (csv_line(header), *map(csv_line, rows)))

    def markdown(self) -> str:
        header, *rows = (
            [str(cell) if isinstance(cell, Figure) else markdown_text(str(cell)) for cell in row]
            for row in (self.columns, *self.rows)
        )
        rule = ["---", *["--:"] * (len(header) - 1)]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return table + (f"\n{markdown_text(self._caption)}\n" if self._caption else "")

    def latex(self) -> str:
        header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in self.lines())
        lines = [
            r"% Needs \usepackage{booktabs}.",
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex_text(f'{self.title}. {self._caption}'.strip())}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self.columns) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def files(self) -> dict[str, str]:
        forms = {"csv": self.csv(), "md": self.markdown(), "tex": self.latex()}
        return {f"{self.name}.{suffix}": text for suffix, text in forms.items()}

    @property
    def _caption(self) -> str:
        return " ".join([self.aside, *self.reasons[:20]]).strip()


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=/)|(?<=www)\.", r"\\\g<0>", escape_controls(text))


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in escape_controls(text))


def _values(cell: Cell) -> list[object]:
    return [cell.value, *(cell.interval or (None, None))] if isinstance(cell, Figure) else [cell]
