"""The scores in summary.json."""

import math
from collections.abc import Mapping
from typing import Any

from flwr.app import RecordDict

from fedmeadow.common import wire
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.handshake import Roster
from fedmeadow.common.text import some
from fedmeadow.strategies.evaluation import Evaluation
from fedmeadow.strategies.exchange import read_metrics
from fedmeadow.strategies.loop import Loop


def release(
    loop: Loop, roster: Roster, model: Arrays, stages: Mapping[str, Evaluation]
) -> dict[str, Any]:
    """Hand the released model to the clients, and score it for each of them."""
    reported: dict[str, dict[str, float]] = {}

    def use(name: str, content: RecordDict) -> None:
        metrics = read_metrics(content)
        if not all(map(math.isfinite, metrics.values())):
            raise ValueError("its scores are not finite")
        reported[name] = metrics

    loop.queries().ask(wire.RELEASE, "the release", model, {}, {wire.REPLY_BYTES: 0}, use)
    if unscored := sorted(name for name, metrics in reported.items() if not metrics):
        loop.note(f"Not scored, for lack of test examples of their classes: {some(unscored)}.")
    *_, last = stages.values()
    return {
        "accuracy": last.test.accuracy,
        "validation_accuracy": last.validation.accuracy,
        "stages": {name: stage.test.accuracy for name, stage in stages.items()},
        "clients": [
            {"name": name, "samples": samples, "accuracy": reported.get(name, {}).get("accuracy")}
            for name, samples in roster.samples.items()
        ],
    }
