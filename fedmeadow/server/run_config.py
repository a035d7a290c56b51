"""An experiment's keys in the run config of `flwr run`.

Flower takes only the keys that pyproject.toml declares, each with a value. So all are declared as
`UNSET` there, and only those that the user has changed become settings.
"""

import json
from collections.abc import Mapping
from typing import Any

from fedmeadow.common.config.file import parse_value
from fedmeadow.common.errors import InputError

UNSET = "unset"  # and not an empty text, which is a value that a key may be given
# The keys that say where a run is and how it starts, and are no part of its experiment.
_OF_THE_JOB = ("experiment", "out", "resume", "settings", "mark", "members", "describes", "tries")


def settings_in(run_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the experiment's keys that a run config sets.

    The key `settings` holds any others as JSON, such as those of another package's method.
    """
    try:
        settings = dict(json.loads(run_config.get("settings", "{}")))
    except (TypeError, ValueError):
        raise InputError(
            """settings must be JSON in quotes, as in settings='{"train.lr": 0.1}'."""
        ) from None
    for key, value in run_config.items():
        if key in _OF_THE_JOB or value == UNSET:
            continue
        # A run config has no lists or tables, so they come as text.
        is_nested = isinstance(value, str) and value.startswith(("[", "{"))
        settings[key] = parse_value(key, value) if is_nested else value
    return settings
