"""A run's `privacy`, as the terminal, the report and the model card state it."""

from collections.abc import Iterator, Mapping
from typing import Any

NO_PRIVACY = "The server read each client's update, counts and scores."


def hides_clients(summary: Mapping[str, Any]) -> bool:
    return any(one["samples"] is None for one in summary["clients"])


def describe_privacy(summary: Mapping[str, Any]) -> Iterator[str]:
    """Nothing for a run without any, as of an earlier release."""
    if (summary.get("privacy") or {}).get("secure"):
        yield (
            "With secure sums, the server got nothing but totals over the clients. Each client's "
            "own counts and scores stayed there."
        )
