"""The rules by which a column's cells are read, one by one. Nothing here needs Arrow."""

import contextlib
import math
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

# With "auto", no cell has shown the mark. With "both", the sites have used different ones.
Decimal = Literal["auto", ".", ",", "both"]


class CellRules(BaseModel, frozen=True, allow_inf_nan=False):
    """All that decides what a cell of one column means.

    Attributes:
        unit: The unit of its numbers. It is empty if they have none, and None if that is not known.
        decimal: The decimal mark of a cell such as 1,234.
        missing: The cells that mean "not known", beside the usual words.
        far_codes: Numbers such as -999 that mean the same, since they lie far from the others.
        answers: Whether words for yes and no stand for 1 and 0.
        as_0_3: Whether the column is one of that release, which stored none of the above.
    """

    unit: str | None = ""
    decimal: Decimal = "auto"
    missing: tuple[str, ...] = ()
    far_codes: tuple[float, ...] = ()
    answers: bool = False
    as_0_3: bool = False


def numbers_among(cells: Iterable[str]) -> list[float]:
    """Return those of the listed cells that are numbers."""
    numbers = []
    for cell in cells:
        with contextlib.suppress(ValueError):
            numbers.append(float(cell))
    return list(filter(math.isfinite, numbers))


def one_decimal(marks: Iterable[str]) -> Decimal:
    """Return the `Decimal` of several files or sites that have these."""
    shown = set(marks) - {"auto"}
    if not shown:
        return "auto"
    if shown == {"."}:
        return "."
    return "," if shown == {","} else "both"
