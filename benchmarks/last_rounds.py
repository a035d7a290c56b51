"""Accuracy, and its spread over the clients, as means over a run's last evaluated rounds.

A summary has the spread of the last round alone, which depends on that round's few clients.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

from fedmeadow import api
from fedmeadow.common.config.file import parse_overrides
from fedmeadow.common.tasks.classification.confusion import Confusion
from fedmeadow.strategies.rounds.evaluation import Evaluation


def measure(file: Path, settings: dict[str, Any]) -> tuple[float, float]:
    """Return one run's mean accuracy and mean spread over its evaluated rounds."""
    rounds: dict[int, Evaluation] = {}  # by identity, since each may be asked more than once
    scores = Evaluation.scores

    def keep(evaluation: Evaluation) -> dict[str, float]:
        rounds[id(evaluation)] = evaluation
        return scores(evaluation)

    with tempfile.TemporaryDirectory() as out, patch.object(Evaluation, "scores", keep):
        api.run(file, settings, out=out, engine="inline")
        clients = json.loads((Path(out) / "details.json").read_text())["clients"]
    mixes = [dict(client["classes"]) for client in clients]
    accuracies = []
    spreads = []
    for evaluation in rounds.values():
        confusion = evaluation.test.statistic
        assert isinstance(confusion, Confusion)
        recalls = confusion.recalls()
        by_client = [fmean([recalls[label] for label in mix], mix.values()) for mix in mixes]
        accuracies.append(scores(evaluation)["accuracy"])
        spreads.append(stdev(by_client))
    return fmean(accuracies), fmean(spreads)


def main() -> None:
    """Print a line for each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--methods", default="fedavg,fedpw")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    for method in args.methods.split(","):
        settings = parse_overrides(args.set) | {"method": method}
        runs = [measure(args.file, settings | {"seed": seed}) for seed in range(args.seeds)]
        accuracy, spread = map(fmean, zip(*runs, strict=True))
        print(f"{method}: accuracy {accuracy:.1%}, spread {spread:.1%}", flush=True)


if __name__ == "__main__":
    main()
