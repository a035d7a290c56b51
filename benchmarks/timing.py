"""FedMeadow's rounds on Ray, timed from outside."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from fedmeadow import api
from fedmeadow.server.events import Event

WORKLOADS = Path(__file__).parent / "workloads"


def time_rounds(
    workload: str,
    settings: Mapping[str, Any],
    rounds: int,
    out: Path,
    workers: int,
    after: Callable[[int], None] = lambda _number: None,
) -> list[float]:
    """Return the seconds between rounds' ends, checkpoints included. Nothing is evaluated."""
    ends = []

    def clock(event: Event) -> None:
        if event["event"] == "round":
            ends.append(time.perf_counter())
            after(event["round"])
            if event["round"] == rounds:
                raise KeyboardInterrupt

    changes = {"train.device": "cpu", **settings, "rounds": rounds + 1}
    with suppress(KeyboardInterrupt):
        api.run(WORKLOADS / f"{workload}.toml", changes, out=out, workers=workers, report=clock)
    if len(ends) < rounds:
        raise KeyboardInterrupt  # the user's own
    return [end - start for start, end in pairwise(ends)]
