"""Results, as they are printed."""

from collections.abc import Mapping
from typing import Any

from fedmeadow.server.events import percent


def format_summary(summary: Mapping[str, Any]) -> str:
    rows = {
        "accuracy, trained" if stage == "trained" else f"accuracy after {stage}": accuracy
        for stage, accuracy in summary["stages"].items()
    }
    if summary["validation_accuracy"] is not None:
        rows["validation accuracy"] = summary["validation_accuracy"]
    width = max(map(len, rows))
    return "\n".join(f"{label:<{width}}  {percent(score):>8}" for label, score in rows.items())
