"""All that a client says of a column of its table. It adds up across clients."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from fedmeadow.common.inputs.columns import MOST_CATEGORIES

FEWEST_ROWS = 5  # of a category that is named, or of a column whose sums are sent
LONGEST_NAME = 255

Holds = Literal[
    "numbers", "yes-no", "categories", "nothing", "identifiers", "dates", "prose", "many categories"
]
Remark = Literal["gives the label away", "never repeats", "leading zeros", "sentinel"]
_Name = Annotated[str, Field(max_length=LONGEST_NAME)]
_Count = Annotated[int, Field(ge=0, lt=2**40)]


class ColumnSummary(BaseModel, frozen=True, allow_inf_nan=False):
    """Of its training rows."""

    name: _Name
    holds: Holds
    remarks: tuple[Remark, ...] = Field((), max_length=4)
    known: _Count = 0
    missing: _Count = 0
    # Of the known numbers and of their squares, unless they are too few.
    sums: tuple[float, Annotated[float, Field(ge=0, le=1e72)]] | None = None
    categories: dict[_Name, _Count] = Field({}, max_length=MOST_CATEGORIES)

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        total, squares = self.sums or (0, 0)
        if self.sums and not (self.known and abs(total) <= 1.001 * (squares * self.known) ** 0.5):
            raise ValueError("no numbers have these sums")
        if sum(self.categories.values()) > self.known:
            raise ValueError("its categories have more rows than the column")
        return self
