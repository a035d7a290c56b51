"""All that a client says of a column of its table. It adds up across clients."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from fedmeadow.common.inputs.columns import MOST_CATEGORIES

LONGEST_NAME = 255

Holds = Literal[
    "numbers",
    "yes-no",
    "categories",
    "nothing",
    "identifiers",
    "patients",
    "dates",
    "prose",
    "many categories",
]
Remark = Literal[
    "gives the label away", "never repeats", "leading zeros", "sentinel", "one for each patient"
]
ONE_EACH: Remark = "one for each patient"
_Name = Annotated[str, Field(max_length=LONGEST_NAME)]
_Count = Annotated[int, Field(ge=0, lt=2**40)]


class ColumnSummary(BaseModel, frozen=True, allow_inf_nan=False):
    """Of its training rows."""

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
