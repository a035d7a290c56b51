"""An experiment's `format` chooses its defaults, so that a stored file gives the same model."""

from collections.abc import Mapping
from typing import Any

# What a key meant before it had another default, or before it existed.
_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "data": {"strict": False, "window": "full"},
    "distill": {"batch-size": 64, "widths": "widest", "shift": 0, "clip": 0.0},
    "fedfd": {"weight": 10.0, "size-power": 0.0, "projection-rate": 1.0},
    "fedpw": {"mask-rate": 0.8, "consensus": "product", "size-power": 0.0},
}


def with_format_defaults(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Every key that `tables` set stays."""
    filled = dict(tables)
    for name, defaults in _OF_FORMAT_1.items() if tables.get("format") == 1 else ():
        if isinstance(own := tables.get(name, {}), dict):  # anything else is refused later
            filled[name] = defaults | own
    return filled
