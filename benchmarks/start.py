"""What surrounds the rounds: a one-round run from start to exit, and the end for many clients."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from timing import WORKLOADS

from fedmeadow import api
from fedmeadow.server.events import Event


def one_round(engine: str) -> float:
    """Return the seconds from the start of a one-round command to its exit."""
    with tempfile.TemporaryDirectory() as out:
        settings = ["--set", "rounds=1", "--set", "method=fedavg"]  # a finish would hide the start
        command = [sys.executable, "-m", "fedmeadow", "run", *settings, "--out", out]
        start = time.perf_counter()
        subprocess.run([*command, "--engine", engine], check=True, capture_output=True)
        return time.perf_counter() - start


def rounds_and_end(source: str, rounds: int) -> tuple[float, float]:
    """Return the seconds of all rounds but the last, and those of all that follows them."""
    moments = {}

    def clock(event: Event) -> None:
        moments[event.get("round", event["event"])] = time.perf_counter()

    settings = {"data.source": source, "partition.clients": 10_000, "train.fraction": 0.005}
    with tempfile.TemporaryDirectory() as out:
        changes = settings | {"rounds": rounds}
        api.run(WORKLOADS / "device.toml", changes, out=Path(out), report=clock)
        return moments[rounds - 1] - moments["start"], time.perf_counter() - moments[rounds - 1]


def main() -> None:
    """Print the time of one round on each engine, and that of a large run's end."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--source", default="cifar10", help="CIFAR-10, by name or on disk")
    parser.add_argument("--rounds", type=int, default=100, help="with 10,000 clients; 0 skips it")
    args = parser.parse_args()
    if args.turns:
        times = [(one_round("ray"), one_round("inline")) for _ in range(args.turns)]
        ray, inline = map(median, zip(*times, strict=True))
        print(f"One round: {ray:.1f} s on Ray, {inline:.1f} s inline ({ray / inline:.2f} times)")
    if args.rounds:
        training, end = rounds_and_end(args.source, args.rounds)
        print(f"10,000 clients: {training:.0f} s for {args.rounds - 1} rounds, {end:.0f} s to end")


if __name__ == "__main__":
    main()
