"""Which of a comparison's keys are settings to choose among, and which change the problem."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedmeadow.common.text import spell

# Keys that change the problem or how it is scored, and not the way to solve it.
_OF_THE_PROBLEM = ("data.", "partition.", "model.limits", "model.widths", "evaluate.positive")
_OF_THE_SOLUTION = (
    "data.augment",
    "data.image-size",
    "data.resize",
    "data.window",
    "data.dicom-rules",
)


def is_tuning_key(key: str) -> bool:
    return key in _OF_THE_SOLUTION or not key.startswith(_OF_THE_PROBLEM)


def tuned_keys(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the tuning keys that have several values among these rows' varied keys."""
    values: dict[str, set[str]] = {}
    for varied in rows:
        for key in filter(is_tuning_key, varied):
            values.setdefault(key, set()).add(spell(varied[key]))
    return sorted(key for key in values if len(values[key]) > 1)
