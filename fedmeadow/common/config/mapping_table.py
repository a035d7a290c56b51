"""An entry of `data.mapping`: how a site's own column becomes one that the experiment knows."""

from pydantic import Field, field_validator

from fedmeadow.common.config.table import Table, joined_keys


class Mapped(Table):
    """The heading, the codes and the unit that a file has for one column."""

    column: str = Field(min_length=1)
    """The column's name in the experiment and the model."""
    heading: str = ""
    """Its heading in the file, if that is another."""
    values: dict[str, str] = Field(default_factory=dict)
    """New values for the file's, as in `{ K = "F" }`. An empty one makes a cell missing."""
    factor: float = 1.0
    """The file's numbers are multiplied by this."""
    offset: float = 0.0
    """This is added after that."""
    site: str = ""
    """The site whose rows are meant. Without one, all rows are."""

    @field_validator("column", "heading", "site", mode="before")
    @classmethod
    def _may_be_a_number(cls, name: object) -> object:
        return str(name) if type(name) is int else name

    @field_validator("values", mode="before")
    @classmethod
    def _may_be_numbers(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        pairs = joined_keys(values)
        return {old: str(new) if type(new) in (int, float) else new for old, new in pairs}

    @field_validator("factor")
    @classmethod
    def _keeps_the_numbers(cls, factor: float) -> float:
        if not factor:
            raise ValueError("it must not be 0")
        return factor

    @property
    def converts(self) -> bool:
        """Whether it changes the unit."""
        return (self.factor, self.offset) != (1, 0)
