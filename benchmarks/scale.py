"""How a round's time and the server's memory grow with clients, updates and rounds, on Ray."""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import joblib
import psutil
from timing import time_rounds


def server_megabytes(field: str) -> float:
    """Return a memory figure of the process that hosts the simulation. Linux only."""
    [server] = (p for p in psutil.Process().children() if "ray_child" in " ".join(p.cmdline()))
    lines = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def all_megabytes() -> float:
    """Return the memory of the whole simulation, with shared pages counted once."""
    return sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True)) / 1e6


def main() -> None:
    """Print the time by the number of clients, and the memory by updates and by rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="cifar10", help="CIFAR-10, by name or on disk")
    parser.add_argument("--workers", type=int, default=joblib.cpu_count())
    args = parser.parse_args()
    memory: dict[int, tuple[float, float, float]] = {}

    def run(settings: dict[str, Any], rounds: int, watched: tuple[int, ...] = ()) -> list[float]:
        def watch(number: int) -> None:
            if number in watched:
                memory[number] = (
                    server_megabytes("VmRSS"),
                    server_megabytes("VmHWM"),
                    all_megabytes(),
                )

        with tempfile.TemporaryDirectory() as out:
            changes = {"data.source": args.source} | settings
            return time_rounds("device", changes, rounds, Path(out), args.workers, watch)

    def population(clients: int, cohort: int, each: int) -> dict[str, Any]:
        sizes = {"partition.clients": clients, "data.limit": each * clients}
        return sizes | {"train.fraction": cohort / clients}

    seconds: dict[int, list[float]] = {1000: [], 10_000: []}
    for clients in [*seconds] * 2:
        seconds[clients] += run(population(clients, 50, 5), 21)
    few, many = map(median, seconds.values())
    print(f"50 clients of 5 images a round: {few:.3f} s of 1,000, {many:.3f} s of 10,000", end=" ")
    print(f"({many / few:.2f} times)", flush=True)

    for method in ("fedavg", "fednova"):  # nodes can add up only the first's updates
        run(population(100, 100, 2) | {"model.name": "resnet18", "method": method}, 2, (2,))
        print(
            f"100 ResNet-18 updates, {method}: the server's peak is {memory[2][1]:,.0f} MB",
            flush=True,
        )

    run(population(1000, 10, 10), 300, (30, 300))
    for name, place in (("server", 0), ("whole simulation", 2)):
        early = memory[30][place]
        late = memory[300][place]
        print(f"The {name}: {early:,.0f} MB at round 30, {late:,.0f} MB at round 300")


if __name__ == "__main__":
    main()
