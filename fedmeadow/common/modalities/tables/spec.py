"""How a table's columns become a model's inputs, and what a client says of its own columns."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.spec import InputReport, InputSpec
from fedmeadow.common.names.column_kinds import MOST_CATEGORIES, MOST_COLUMNS, Holds, Remark
from fedmeadow.common.text import some

MOST_INPUTS = 10_000
LONGEST_NAME = 255
UNKNOWN = -1.0  # a category that is not in the list
FURTHEST = 10.0  # deviations from the mean: one slip of the keyboard must not ruin a round

ONE_EACH: Remark = "one for each patient"
_Name = Annotated[str, Field(max_length=LONGEST_NAME)]
_Count = Annotated[int, Field(ge=0, lt=2**40)]


class ColumnSummary(BaseModel, frozen=True, allow_inf_nan=False):
    """All that a client says of a column's training rows. It adds up across clients."""

    name: _Name
    holds: Holds
    remarks: tuple[Remark, ...] = Field((), max_length=5)
    known: _Count = 0
    missing: _Count = 0
    # Of the known numbers and of their squares, unless they are too few.
    sums: tuple[float, Annotated[float, Field(ge=0, le=1e72)]] | None = None
    categories: dict[_Name, _Count] = Field({}, max_length=MOST_CATEGORIES)
    # Whether there are values or gaps of too few patients, which the figures above do not show.
    has_rare_values: bool = False
    has_rare_gaps: bool = False
    # Where that leaves the sums no variation, or no sums: a power of ten to scale the column by.
    unit: float = Field(0.0, ge=0, le=1e31)

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        total, squares = self.sums or (0, 0)
        if self.sums and not (self.known and abs(total) <= 1.001 * (squares * self.known) ** 0.5):
            raise ValueError("no numbers have these sums")
        if sum(self.categories.values()) > self.known:
            raise ValueError("its categories have more rows than the column")
        return self


class TableReport(InputReport, frozen=True):
    """A client's summaries of its columns. It has none if they are declared or hidden."""

    kind = "table"

    columns: list[ColumnSummary] = Field([], max_length=MOST_COLUMNS)

    def change_since(self, earlier: Self) -> str | None:
        return None if self == earlier else "columns, or how they are read"


class Column(BaseModel, frozen=True, allow_inf_nan=False):
    """How one column is encoded: a number as (x - mean) / scale, a category as a 1 in its input.

    A missing number becomes the mean. A missing or unknown category sets no input.
    """

    name: str
    categories: tuple[str, ...] = ()  # none for a number
    shares: tuple[float, ...] = ()  # of the training rows, by category, if they are known
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    flagged: bool = False  # whether one more input says that the value is missing
    yes_no: bool = False  # whether a number is only ever 1 or 0

    @property
    def inputs(self) -> int:
        """How many of the model's inputs it fills."""
        return (len(self.categories) or 1) + self.flagged


class TableSpec(InputSpec, frozen=True):
    """The columns that a model reads, and how."""

    kind = "table"

    columns: tuple[Column, ...] = ()  # empty until the clients have agreed on them
    missing: tuple[str, ...] = ()  # `data.missing`, which holds for any later rows too

    @property
    def width(self) -> int:
        """How many inputs the columns fill together."""
        return sum(column.inputs for column in self.columns)

    @property
    def has_shares(self) -> bool:
        return any(column.shares for column in self.columns)

    def as_report(self) -> TableReport:
        return TableReport()

    def is_as_declared(self, data: Data) -> bool:
        return not data.columns or self.columns == declared_columns(data)

    def reading(self, data: Data) -> Data:
        return data.changed(missing=[*self.missing, *data.missing])

    def in_words(self) -> list[str]:
        named: dict[str, list[str]] = {"Numbers": [], "Yes or no": [], "Categories": []}
        for column in self.columns:
            if column.categories:
                named["Categories"].append(f"{column.name} ({len(column.categories)})")
            else:
                named["Yes or no" if column.yes_no else "Numbers"].append(column.name)
        named["May be missing"] = [column.name for column in self.columns if column.flagged]
        return [f"{what}: {some(names, 20)}." for what, names in named.items() if names]


def declared_columns(data: Data) -> tuple[Column, ...]:
    """Return the encoding of `data.columns`, in which a range counts as four deviations."""
    columns = []
    for declared in data.columns:
        if declared.categories:
            categories = tuple(declared.categories)
            columns.append(Column(name=declared.name, categories=categories, flagged=True))
        else:
            low, high = declared.range
            mean = (low + high) / 2
            scale = (high - low) / 4
            columns.append(Column(name=declared.name, mean=mean, scale=scale, flagged=True))
    return within_limit(columns)


def within_limit(columns: Sequence[Column]) -> tuple[Column, ...]:
    """Return the columns, or raise InputError if they fill too many inputs."""
    inputs = sum(column.inputs for column in columns)
    if inputs > MOST_INPUTS:
        widest = sorted(columns, key=lambda column: -column.inputs)
        raise InputError(
            f"The columns and their categories make {inputs:,} inputs, and the limit is "
            f"{MOST_INPUTS:,}. The most come from {some(column.name for column in widest)}. List "
            "some in data.drop-columns."
        )
    return tuple(columns)
