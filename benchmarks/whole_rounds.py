"""Whole rounds on one GPU, beside pfl and plain Flower: pfl's own benchmark, `silo` and `resnet`.

Rounds are averaged, so that those with an evaluation count. The first is not timed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from speed import HERE, export, pfl_python, run_peer
from timing import time_rounds

ROUNDS = {"pfl": 1500, "silo": 4, "resnet": 4}
# For the entrants that would not fit into ten minutes.
_FLOWERS_ROUNDS = 11
_SIDE_ROUNDS = 101
_WORKERS = 2
OURS: dict[str, dict[str, Any]] = {
    "FedMeadow, eager": {},
    "FedMeadow, batched": {"train.batch-clients": 25},
    "FedMeadow, CUDA graphs": {"train.cuda-graphs": "auto"},
}


def race(name: str, rounds: int, source: str, device: str) -> None:
    """Run each entrant on one workload, and print their table."""
    seconds: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as temp:
        folder = Path(temp)
        export(name, source, folder, _WORKERS)
        file = folder / "workload.json"
        workload = json.loads(file.read_text())
        peers: dict[str, tuple[list[object], int]] = {
            "pfl": ([pfl_python(), HERE / "plain_pfl.py", folder, "fp32", "plain"], rounds),
            "plain Flower": ([sys.executable, HERE / "plain_flower.py", folder], _FLOWERS_ROUNDS),
        }
        for title, (command, most) in peers.items():
            file.write_text(json.dumps(workload | {"device": device, "rounds": min(rounds, most)}))
            run_peer(folder, command, [{"PFL_PYTORCH_DEVICE": device}])
            seconds[title] = json.loads((folder / "seconds.json").read_text())
        for number, (title, changes) in enumerate(OURS.items(), start=1):
            settings = {"data.source": source, "train.device": device, **changes}
            count = rounds if number == len(OURS) else min(rounds, _SIDE_ROUNDS)
            seconds[title] = time_rounds(name, settings, count, folder / title, _WORKERS)
    print(f"{name:26}{'rounds':>8}{'s a round':>12}{'times pfl':>12}")
    for title, times in seconds.items():
        speed = fmean(seconds["pfl"]) / fmean(times)
        print(f"{title:26}{len(times):8}{fmean(times):12.3f}{speed:12.2f}")
    print(flush=True)


def main() -> None:
    """Race the entrants on each workload."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(ROUNDS), default=list(ROUNDS))
    parser.add_argument("--source", default="cifar10", help="CIFAR-10, by name or on disk")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, help="for every workload")
    args = parser.parse_args()
    for name in args.workloads:
        race(name, args.rounds or ROUNDS[name], args.source, args.device)


if __name__ == "__main__":
    main()
