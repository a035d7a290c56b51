"""pfl's own benchmark on one GPU, beside pfl and plain Flower. It prints the manual's table.

Rounds are averaged, so that those with an evaluation count. The first is not timed.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from speed import HERE, export, pfl_python, run_peer
from timing import time_rounds

from fedmeadow.launch.resources import WORKERS_PER_GPU

_SLOW_ROUNDS = 11  # for the entrants that would not fit into ten minutes, with one evaluation

Entrant = Callable[[], list[float]]  # it returns the seconds of each round


def run_other(folder: Path, command: list[object], rounds: int) -> list[float]:
    """Run another simulator on the folder's workload."""
    file = folder / "workload.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"device": "cuda", "rounds": rounds}))
    run_peer(folder, command, [{"PFL_PYTORCH_DEVICE": "cuda"}])
    return list(json.loads((folder / "seconds.json").read_text()))


def run_ours(source: str, changes: dict[str, Any], rounds: int) -> list[float]:
    """Run FedMeadow on Ray, at its defaults but for the `changes`."""
    settings = {"data.source": source, "train.device": "cuda", **changes}
    with tempfile.TemporaryDirectory() as out:
        return time_rounds("pfl", settings, rounds, Path(out), WORKERS_PER_GPU)


def entrants(source: str, folder: Path, rounds: int) -> dict[tuple[str, str], Entrant]:
    """Return each entrant by its title and precision. pfl comes first."""
    found: dict[tuple[str, str], Entrant] = {}
    for precision in ("fp32", "bf16"):
        pfl: list[object] = [pfl_python(), HERE / "plain_pfl.py", folder, precision, "plain"]
        found["pfl", precision] = partial(run_other, folder, pfl, rounds)
        ours = {"train.precision": precision}
        found["FedMeadow", precision] = partial(run_ours, source, ours, rounds)
    flower: list[object] = [sys.executable, HERE / "plain_flower.py", folder]
    found["Plain Flower", "fp32"] = partial(run_other, folder, flower, _SLOW_ROUNDS)
    at_once = {"train.precision": "bf16", "train.batch-clients": "auto"}
    found["FedMeadow, clients at once", "bf16"] = partial(run_ours, source, at_once, rounds)
    eager = {"train.precision": "bf16", "train.cuda-graphs": False}
    found["FedMeadow, eager", "bf16"] = partial(run_ours, source, eager, _SLOW_ROUNDS)
    return found


def main() -> None:
    """Race the entrants, and print each one's row as it ends."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="cifar10", help="CIFAR-10, by name or on disk")
    parser.add_argument("--rounds", type=int, default=101, help="of the benchmark's 1,500")
    parser.add_argument("--only", default="", help="pfl, and the entrants that match this pattern")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| | Precision | Rounds timed | Milliseconds a round | Speed beside pfl |")
    print("|---|---|---|---|---|")
    of_pfl: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as temp:
        export("pfl", args.source, Path(temp), WORKERS_PER_GPU)
        for (title, precision), run in entrants(args.source, Path(temp), args.rounds).items():
            if title != "pfl" and not re.search(args.only, title):
                continue
            seconds = run()
            mean = fmean(seconds)
            speed = of_pfl.setdefault(precision, mean) / mean
            row = f"| {title} | {precision} | {len(seconds)} | {1000 * mean:.0f} | {speed:.2f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
