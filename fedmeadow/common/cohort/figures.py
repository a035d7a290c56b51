"""The figures of a cohort. They are rounded at the sites, and those of several sites add up."""

import math
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.cohort.outline import Outline, Variable
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.modalities.observed import Held, Profile
from fedmeadow.common.sums import DIGITS, from_digits, to_digits


class Count(NamedTuple):
    """A number of rows, of which only an estimate and its bounds leave a site."""

    estimate: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @property
    def is_suppressed(self) -> bool:
        """Whether it may stand for a few patients."""
        return self.high > 0 and self.low < FLOOR


class Size(NamedTuple):
    """How many sites, patients and rows some figures are of.

    Attributes:
        training_only: The sites that leave out their held-out patients, since those are so few.
        too_small: The sites that have too few patients to say anything. They count nowhere else.
    """

    sites: int = 0
    patients: int = 0
    rows: int = 0
    training_only: int = 0
    too_small: int = 0


class Marks(NamedTuple):
    """The number of sites at which each of these holds for a column.

    Attributes:
        lacking: The site has no such column.
        other_type: It has words where the others have numbers, or the reverse.
        withheld: Its numbers are in no mean, since that would tell of a few patients.
        trimmed: A few of its numbers are far from all others, and are in no mean.
        constant: All of its numbers are the same.
        negative: Enough of its patients have a number below zero.
    """

    lacking: int = 0
    other_type: int = 0
    withheld: int = 0
    trimmed: int = 0
    constant: int = 0
    negative: int = 0


class Moments(NamedTuple):
    """Sums over rows: of ones, of numbers, of their squares, and of the step of their rounding."""

    rows: Fraction = Fraction()
    total: Fraction = Fraction()
    squares: Fraction = Fraction()
    grains: Fraction = Fraction()

    @classmethod
    def of(cls, rows: float, mean: float, deviation: float, grain: float) -> Self:
        """Return the sums of so many numbers, which have this mean and sample deviation."""
        weight = Fraction(rows)
        squares = weight * Fraction(mean) ** 2 + (weight - 1) * Fraction(deviation) ** 2
        return cls(weight, weight * Fraction(mean), squares, weight * Fraction(grain))

    @property
    def mean(self) -> float:
        """The mean of the numbers."""
        return float(self.total / self.rows)

    @property
    def deviation(self) -> float:
        """Their sample standard deviation."""
        variance = (self.squares - self.total**2 / self.rows) / (self.rows - 1)
        return math.sqrt(max(float(variance), 0))

    @property
    def grain(self) -> float:
        """The step to which the sites have rounded both, on average."""
        return float(self.grains / self.rows)

    @property
    def is_known(self) -> bool:
        """Whether any site has told of its numbers."""
        return self.rows > 1


class Figures(BaseModel, frozen=True):
    """The figures of one variable.

    Attributes:
        missing: The rows without a value.
        rare: The rows with any value that too few of their site's patients have.
        values: The rows with each of the variable's values.
    """

    missing: Count = Count()
    rare: Count = Count()
    values: list[Count] = []
    moments: Moments = Moments()
    marks: Marks = Marks()

    def profile(self, variable: Variable, rows: int) -> Profile:
        """Return them as a modality compares them."""
        missing = round(self.missing.estimate)
        counts = {
            value: round(count.estimate)
            for value, count in zip(variable.values, self.values, strict=True)
            if count.low >= FLOOR
        }
        moments = self.moments
        holds: Held = "numbers" if variable.kind == "codes" else variable.kind
        shown = (moments.mean, moments.deviation) if moments.is_known else None
        return Profile(variable.name, holds, rows - missing, missing, counts, shown)


class Account(BaseModel, frozen=True):
    """One column of the table: the figures of each variable, at one site or at several."""

    size: Size
    figures: list[Figures]

    def to_arrays(self) -> Arrays:
        """Return it as arrays of the `account_shapes`, whose sum is the account of all sites."""
        figures = self.figures
        counts = [count for each in figures for count in (each.missing, each.rare, *each.values)]
        digits = [to_digits(number) for each in figures for number in each.moments]
        return {
            "size": np.array(self.size, np.float64),
            "counts": np.array(counts, np.float64).ravel(),
            "moments": np.array(digits, np.float64).ravel(),
            "marks": np.array([each.marks for each in figures], np.float64).ravel(),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, outline: Outline) -> Self:
        """Return the account that such arrays, or a sum of them, stand for."""
        counts = iter(arrays["counts"].reshape(-1, len(Count._fields)).tolist())
        moments = arrays["moments"].reshape(-1, len(Moments._fields), DIGITS)
        marks = arrays["marks"].reshape(-1, len(Marks._fields))
        figures = [
            Figures(
                missing=Count(*next(counts)),
                rare=Count(*next(counts)),
                values=[Count(*next(counts)) for _ in variable.values],
                moments=Moments(*map(from_digits, moments[place])),
                marks=Marks(*_whole(marks[place])),
            )
            for place, variable in enumerate(outline.variables)
        ]
        return cls(size=Size(*_whole(arrays["size"])), figures=figures)


def account_shapes(outline: Outline) -> Shapes:
    """Return the shapes of an account's arrays, which depend on no site's data."""
    variables = outline.variables
    cells = sum(2 + len(variable.values) for variable in variables)
    return {
        "size": (len(Size._fields),),
        "counts": (cells * len(Count._fields),),
        "moments": (len(variables) * len(Moments._fields) * DIGITS,),
        "marks": (len(variables) * len(Marks._fields),),
    }


class Cohort(BaseModel, frozen=True):
    """All that a description finds.

    Attributes:
        noun: What the modality calls its examples.
        outline: The rows of the table.
        overall: The figures of all sites together.
        sites: Each site's own, where they may be seen.
        is_secure: Whether only their total has reached the server.
        disagreements: The faults that the sites' columns and classes show.
    """

    noun: str
    outline: Outline
    overall: Account
    sites: dict[str, Account] = {}
    is_secure: bool = False
    disagreements: list[str] = []


def _whole(numbers: Array) -> list[int]:
    return [round(number) for number in numbers.tolist()]
