"""Seconds a round of `silo`: FedMeadow against a plain Flower app, both on Ray, taking turns."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from fedmeadow import api
from fedmeadow.common.config_file import read_tables
from fedmeadow.common.data.federation import build_federation
from fedmeadow.common.device import CPU, pick_precision
from fedmeadow.launch.environment import offline_environment
from fedmeadow.launch.resources import usable_cores
from fedmeadow.server.events import Event
from fedmeadow.strategies.experiment import make_experiment

HERE = Path(__file__).parent
SILO = HERE / "silo.toml"
BASELINE = "plain Flower, fp32"


def export_partitions(source: str, folder: Path) -> None:
    """The same clients' examples, ready to train on, for the baseline."""
    federation = build_federation(make_experiment(read_tables(SILO, {"data.source": source})))
    for name, holding in federation.holdings.items():
        images = federation.pool.images(holding.train).transpose(0, 3, 1, 2)
        scaled = np.ascontiguousarray(images, dtype=np.float32) / 127.5 - 1
        np.savez(
            folder / f"{name}.npz", images=scaled, labels=federation.pool.labels[holding.train]
        )


def time_plain_flower(folder: Path, workers: int, rounds: int) -> list[float]:
    """Every round but the first."""
    command = [sys.executable, HERE / "plain_flower.py", folder, workers, rounds + 1]
    output = subprocess.run(
        list(map(str, command)), env=offline_environment(folder), capture_output=True, text=True
    )
    if output.returncode:
        sys.exit(output.stderr)
    seconds: list[float] = json.loads(output.stdout.splitlines()[-1])
    return seconds[1:]


def time_fedmeadow(source: str, precision: str, workers: int, rounds: int) -> list[float]:
    """From one round's end to the next, so checkpoints count. The last round would evaluate."""
    ends = []

    def clock(event: Event) -> None:
        if event["event"] == "round":
            ends.append(time.perf_counter())

    settings = {
        "data.source": source,
        "rounds": rounds + 2,
        "train.precision": precision,
        "train.device": "cpu",
    }
    with tempfile.TemporaryDirectory() as out:
        api.run(SILO, settings, out=out, workers=workers, report=clock)
    return [end - start for start, end in pairwise(ends[:-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="cifar10", help="CIFAR-10, by name or on disk")
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=4, help="timed rounds a turn")
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        export_partitions(args.source, Path(folder))
        entrants: dict[str, Callable[[int, int], list[float]]] = {
            BASELINE: partial(time_plain_flower, Path(folder))
        }
        for precision in ("fp32", pick_precision("auto", CPU)):
            entrants[f"FedMeadow, {precision}"] = partial(time_fedmeadow, args.source, precision)
        seconds: dict[str, list[float]] = {name: [] for name in entrants}
        for _ in range(args.turns):
            for name, entrant in entrants.items():
                seconds[name] += entrant(args.workers, args.rounds)

    print(f"{'':22}{'median s':>10}{'range':>14}{'speed-up':>10}")
    for name, times in seconds.items():
        spread = f"{min(times):.2f}-{max(times):.2f}"
        ratio = median(seconds[BASELINE]) / median(times)
        print(f"{name:22}{median(times):10.2f}{spread:>14}{ratio:10.2f}")


if __name__ == "__main__":
    main()
