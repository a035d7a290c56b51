"""What `method = "auto"` and `diagnose` may choose for a user, and how a choice is applied."""

from collections.abc import Mapping
from typing import Any

from fedmeadow.common.config.settings import flatten

_CHOOSABLE = ("train.lr", "train.momentum")


def open_keys(tables: Mapping[str, Any]) -> list[str]:
    """Those that the user has listed as open, or else those that the user has not set."""
    given = flatten(tables)
    return list(given.get("auto.open", [key for key in _CHOOSABLE if key not in given]))


def careful_options(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the strictest `secure` and `min-count` of these tables, if any is strict."""
    options = [table for table in tables.values() if isinstance(table, dict)]
    careful: dict[str, Any] = {}
    if any(table.get("secure") is True for table in options):
        careful["secure"] = True
    counts = [table["min-count"] for table in options if type(table.get("min-count")) is int]
    if max(counts, default=0) > 1:
        careful["min-count"] = max(counts)
    return careful


def with_choice(
    tables: Mapping[str, Any], method: str, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Whichever head is chosen, it is fitted as privately as the user asked for any other."""
    chosen: dict[str, Any] = {"method": method}
    chosen |= {key: value for key, value in tables.items() if key not in ("method", "auto")}
    for key, value in settings.items():
        table, name = key.split(".")
        chosen[table] = chosen.get(table, {}) | {name: value}
    careful = careful_options(tables)
    if careful:
        for name in sorted({"ccvr", "lda"} & set(method.split("+"))):
            chosen[name] = chosen.get(name, {}) | careful
    return chosen
