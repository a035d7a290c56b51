"""An entry of `data.columns`: what a user states about one column of a table."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from fedmeadow.common.config.table import Table

ColumnType = Literal["auto", "number", "yes-no", "category", "ignore"]
_ANSWERS_TO_CHECKS = {"differs", "known-beforehand"}
_LARGEST = 1e30


class Declared(Table):
    """What a user states about a column. Whatever it leaves open is inferred from the rows."""

    name: str = Field(min_length=1)
    """The column's heading."""
    type: ColumnType = "auto"
    """What it holds. A type keeps a column that would be left out, and `"ignore"` leaves it out."""
    range: list[float] = Field(default_factory=list)
    """For a number, `[low, high]`."""
    categories: list[str] = Field(default_factory=list)
    """For a category, all of its values."""
    unit: str = Field("", max_length=20)
    """The unit of its numbers, such as `"mg"`. A cell that names none is in this unit."""
    decimal: Literal["auto", ".", ","] = "auto"
    """Its decimal mark, in place of `data.decimal`."""
    missing: list[str] = Field(default_factory=list)
    """More cells that mean "not known" in this column."""
    real: list[float] = Field(default_factory=list)
    """Numbers such as 999 that are real values here, and no codes for "not known"."""
    differs: bool = False
    """Whether the sites, or new rows, really differ in it."""
    known_beforehand: bool = False
    """Whether it is known at the time of a prediction."""

    @field_validator("categories", "missing", mode="before")
    @classmethod
    def _lists_names(cls, names: object) -> object:
        return as_names(names)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        is_range = len(self.range) == 2 and -_LARGEST < self.range[0] < self.range[1] < _LARGEST
        if (self.range and not is_range) or (self.range and self.categories):
            raise ValueError(f"'{self.name}' needs either range = [low, high] or its categories")
        is_number = self.range or self.unit or self.real or self.type in ("number", "yes-no")
        if is_number and self.is_category:
            raise ValueError(f"'{self.name}' is described both as a number and as a category")
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_stated(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Stored runs have both `range` and `categories`, and are held to these when resumed."""
        kept = ("range", "categories") if self.range or self.categories else ()
        fields = dump(self).items()
        return {
            key: value
            for key, value in fields
            if key in (*kept, "name") or (value and value != "auto")
        }

    @property
    def is_kept(self) -> bool:
        """Whether its type is stated, so that it is a feature whatever it looks like."""
        return self.type not in ("auto", "ignore")

    @property
    def is_category(self) -> bool:
        """Whether it is stated to hold categories."""
        return self.type == "category" or bool(self.categories)

    @property
    def is_number(self) -> bool:
        """Whether it is stated to hold numbers."""
        return self.type == "number" or bool(self.range or self.unit or self.real)

    @property
    def is_complete(self) -> bool:
        """Whether it can be encoded without a look at any row."""
        return bool(self.range or self.categories) or self.type == "yes-no"

    @property
    def is_listed(self) -> bool:
        """Whether it lists a feature. An entry that only answers a check does not."""
        stated = self.model_dump().keys() - {"name"}
        return self.type != "ignore" and not (stated and stated <= _ANSWERS_TO_CHECKS)

    def overridden_by(self, other: "Declared") -> Self:
        """Return it with all that another entry for the same column states."""
        stated = other.model_dump(by_alias=False, exclude={"name"})
        changes = {key: value for key, value in stated.items() if value}
        return self.changed(**changes | {"missing": [*self.missing, *other.missing]})


def as_names(names: object) -> list[object]:
    """Return a list of names. One name may stand for a list, and a number for its digits."""
    listed = names if isinstance(names, list) else [names]
    return [str(name) if type(name) in (int, float) else name for name in listed]
