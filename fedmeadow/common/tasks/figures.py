"""What a task hands to the reports: figures, tables, curves and counts, as plain data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fedmeadow.common.tasks.scoring import Score
from fedmeadow.common.tasks.summary import Scored

MOST_ROWS = 1000  # of a table
UNFOLDED_ROWS = 20  # of a long one


@dataclass(frozen=True)
class Figure:
    """The value of a score, which spells itself as that score is read."""

    score: Score
    value: float | None
    interval: Sequence[float] | None = None
    deviation: float | None = None  # over seeds
    why_none: str = ""
    signed: bool = False
    is_best: bool = False  # of its column, which a table then sets in bold

    @classmethod
    def of(cls, score: Score, scored: Scored, signed: bool = False) -> Self:
        """Return one score of `scored`, with its interval or the reason why it is undefined."""
        interval = scored.intervals.get(score.key)
        why_none = scored.undefined.get(score.key, "")
        return cls(score, scored.value(score.key), interval, None, why_none, signed)

    @property
    def number(self) -> str:
        """The value without its unit."""
        return "n/a" if self.value is None else self._spell(self.value)

    @property
    def range(self) -> str:
        """The interval in brackets, or the deviation, or nothing."""
        if self.interval:
            return f"[{', '.join(map(self._spell, self.interval))}]"
        return "" if self.deviation is None else f"± {self._spell(self.deviation)}"

    @property
    def ends(self) -> str:
        """The interval in words, or nothing."""
        return " to ".join(map(self._spell, self.interval or ()))

    @property
    def bar(self) -> float:
        """The share of its cell that a bar fills. A score in the target's unit has no bar."""
        if self.value is None or math.isinf(self.score.highest):
            return 0.0
        return max(round(self.value / self.score.highest, 3), 0.0)

    def __str__(self) -> str:
        return f"{self.number} {self.range}".strip()

    def in_words(self, digits: int = 1) -> str:
        """Return it for a sentence, with its unit and its interval. A share has `digits`."""
        if self.value is None:
            return "n/a"
        text = self._spell(self.value, digits)
        if self.score.is_share:
            text += " %"
        if self.interval:
            text += f" (95 % interval {self.ends})"
        return text

    def as_difference(self) -> str:
        """Return it as the distance between two scores, which for shares is in points."""
        return f"{self.number} points" if self.score.is_share else self.number

    def _spell(self, value: float, digits: int = 1) -> str:
        sign = "+" if self.signed else ""
        if self.score.is_share:
            return f"{100 * value:{sign}.{digits}f}"
        decimals = 3
        if math.isinf(self.score.highest) and self.value:
            # Its unit may be of any size, so the value gets four digits. Its range follows it.
            decimals = max(3 - math.floor(math.log10(abs(self.value))), 0)
        return f"{value:{sign}.{decimals}f}"


Cell = str | int | Figure


@dataclass(frozen=True)
class Counts:
    """Counts for each row of a table, which a report draws as a heat map."""

    title: str
    columns: Sequence[str]
    counts: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Table:
    """A table whose first column names its rows."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    aside: str = ""
    name: str = ""  # of its files, if it is published
    has_bars: bool = False
    has_words: bool = False  # whether its cells are set to the left, as text is
    heat: Counts | None = None  # a page draws these after the first column
    shown: int = 0  # if not 0, a page folds away the rows after so many
    groups: Sequence[str] = ()  # for each column, the start of its heading that neighbours share

    @property
    def caption(self) -> str:
        """What a file says beside the table."""
        return " ".join([self.aside, *self.reasons]).strip()

    @property
    def reasons(self) -> list[str]:
        """Why the first of the missing scores are undefined."""
        undefined = (
            f"{row[0]}: {cell.why_none}."
            for row in self.rows
            for cell in row
            if isinstance(cell, Figure) and cell.why_none
        )
        return list(dict.fromkeys(undefined))[:20]


@dataclass(frozen=True)
class Curves:
    """Lines by their labels, from 0 to 100 on both axes. Their points are joined in order."""

    title: str
    x_label: str
    lines: Mapping[str, Sequence[tuple[float, float]]]
    diagonal: str = ""  # what a straight line between the corners stands for, if anything


def heading(score: Score) -> str:
    """Return a score's title as it begins a line."""
    return score.title[0].upper() + score.title[1:]


def units_of(scores: Iterable[Score]) -> str:
    """Return a sentence that says which of these scores are shown in per cent, if any is."""
    listed = list(dict.fromkeys(scores))
    plain = [score.title for score in listed if not score.is_share]
    if len(plain) == len(listed):
        return ""
    if len(plain) > 1:
        return f"Percent, but for {', '.join(plain[:-1])} and {plain[-1]}."
    return f"Percent, but for {plain[0]}." if plain else "Percent."


def count_cell(count: int | None) -> Cell:
    """Return a count for a table. Privacy may have withheld it."""
    return "n/a" if count is None else count


def stage_titles(stages: Iterable[str]) -> list[str]:
    """Return what to call the model as it was trained, and after each finish."""
    return [stage if stage == "trained" else f"after {stage}" for stage in stages]


def decimal_cell(value: float | None) -> Cell:
    """Return a measure that is no score for a table, with two decimals."""
    return "n/a" if value is None else f"{value:.2f}"
