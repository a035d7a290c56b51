"""What every table of settings is."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Table(BaseModel):
    """A TOML table: frozen, strictly typed, with dashed keys and no unknown ones."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
    )

    def changed(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
