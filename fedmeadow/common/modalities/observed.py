"""What a modality and the description of a cohort hand each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedmeadow.common.arrays import Array

Held = Literal["numbers", "yes-no", "categories", "nothing"]


@dataclass(frozen=True)
class Observed:
    """One column of some rows. It stays at its site.

    Attributes:
        name: Its heading.
        holds: What its cells are.
        values: By row, a number or the place of a category. A missing one is NaN.
        categories: The names of its categories.
        unit: The unit of its numbers, if the cells or the user name one.
        missing_codes: Numbers such as 99 that are gaps here, if five patients have them.
        is_worded: Whether its yes and no are written as words, and not as 1 and 0.
        left_out: Why no model would read it, as in "they hold dates". Then it holds nothing.
        suspected: The same, if it holds only where most sites say so.
        is_target: Whether it is the label, or one of the findings.
    """

    name: str
    holds: Held
    values: Array
    categories: Sequence[str] = ()
    unit: str = ""
    missing_codes: Sequence[str] = ()
    is_worded: bool = False
    left_out: str = ""
    suspected: str = ""
    is_target: bool = False


@dataclass(frozen=True)
class Profile:
    """The rounded figures of one column, at one site or at several together.

    Attributes:
        name: Its heading.
        holds: What its cells are.
        known: The rows that have a value.
        missing: The other rows.
        counts: The rows of each category or code that enough patients have.
        moments: The mean and the deviation of its numbers, if they may be told.
    """

    name: str
    holds: Held
    known: int
    missing: int
    counts: Mapping[str, int] = field(default_factory=dict)
    moments: tuple[float, float] | None = None
