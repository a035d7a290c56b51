"""What every table of settings is."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from fedmeadow.common.errors import InputError

Tables = dict[str, Any]  # settings as a TOML file nests them, not yet checked


class Table(BaseModel):
    """A TOML table: frozen, strictly typed, with dashed keys and no unknown ones.

    A docstring under a field describes its key.
    """

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def changed(self, **changes: Any) -> Self:
        """Return a copy with other values for these fields, which are not checked."""
        return self.model_copy(update=changes)


def names_code(value: str) -> bool:
    """Say whether a key's value has the form `package.module:name`."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", value) is not None


def beneath(tables: Mapping[str, Any], defaults: Mapping[str, Any]) -> Tables:
    """Return `tables` with those of the `defaults` that they do not set, table by table."""
    merged = dict(tables)
    for key, default in defaults.items():
        value = merged.setdefault(key, default)
        if isinstance(value, dict) and isinstance(default, dict):  # any other is refused later
            merged[key] = default | value
    return merged


def nested(settings: Mapping[str, Any]) -> Tables:
    """Return settings that are given by dotted key as nested tables."""
    tables: Tables = {}
    for key, value in settings.items():
        assign(tables, key, value)
    return tables


def joined_keys(table: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the keys joined again, since a dotted key splits a name such as "1.5" in two."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from joined_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def assign(tables: Tables, key: str, value: Any) -> None:
    """Set one dotted key in nested tables."""
    *parents, last = key.split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise InputError(f"Cannot set '{key}': '{parent}' is a value, not a table.")
    tables[last] = value
