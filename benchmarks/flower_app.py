"""The accuracy of each method in examples/flower-app, whose nodes run in this process.

python benchmarks/flower_app.py
python benchmarks/flower_app.py --methods fedavg --seeds 10,11 --run-config held-out=validation
"""

import argparse
import logging
import statistics
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context, RecordDict

from fedmeadow.common.config.file import parse_overrides
from fedmeadow.server.grids.inline import InlineGrid

APP = Path(__file__).parents[1] / "examples" / "flower-app"


def run_app(changes: dict[str, Any], nodes: int) -> dict[str, float]:
    """Return the scores of one run of the app that is on the import path."""
    project = tomllib.loads((APP / "pyproject.toml").read_text())
    config = project["tool"]["flwr"]["app"]["config"] | changes
    grid = InlineGrid(import_module("client_app").app, nodes, config)
    context = Context(grid.run.run_id, 0, {}, RecordDict(), config)
    scores: dict[str, float] = import_module("server_app").run(grid, context)
    return scores


def main() -> None:
    """Print each method's scores, as the mean and by seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default="fedavg,ccvr,lda,fedloge,fedpw,heterofl,fedfd")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--run-config", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    changes = parse_overrides(arguments.run_config)
    sys.path.insert(0, str(APP))
    torch.set_num_threads(1)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for method in arguments.methods.split(","):
        runs = [
            run_app(changes | {"method": method, "seed": int(seed)}, arguments.nodes)
            for seed in arguments.seeds.split(",")
        ]
        for name in runs[0]:
            scores = [100 * run[name] for run in runs]
            each = ", ".join(f"{score:.1f}" for score in scores)
            print(f"{method:8} {name:18} {statistics.mean(scores):5.1f} % ({each})", flush=True)


if __name__ == "__main__":
    main()
