"""A run's `privacy`, as the terminal, the report and the model card state it."""

from collections.abc import Iterator, Mapping
from typing import Any

NO_PRIVACY = "The server read each client's update, counts and scores."
_SERVER_ADDED_NOISE = "The server read the updates and added the noise, so it had to be trusted."


def hides_clients(summary: Mapping[str, Any]) -> bool:
    return any(one["samples"] is None for one in summary["clients"])


def describe_privacy(summary: Mapping[str, Any]) -> Iterator[str]:
    """Nothing for a run without any, as of an earlier release."""
    privacy = summary.get("privacy") or {}
    if privacy.get("epsilon") is not None:
        unit = "client as a whole" if privacy["unit"] == "client" else "training example"
        trusts = privacy["unit"] == "client" and not privacy["secure"]
        yield (
            f"Differential privacy for each {unit}: epsilon {privacy['epsilon']:g} was spent, at "
            f"delta {privacy['delta']:g}. "
            + (_SERVER_ADDED_NOISE if trusts else "The clients added the noise themselves.")
        )
    if privacy.get("secure"):
        yield (
            "With secure sums, the server got nothing but totals over the clients. Each client's "
            "own counts and scores stayed there."
        )
        if summary.get("unscored") and privacy.get("epsilon") is None:
            yield "The counts of a client that was lost can be worked out from the totals."
