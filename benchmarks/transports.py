"""Seconds a round with two sites: training alone, and in each kind of deployment."""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from deployments import MODES, Deployment
from machines import Network, wait_until

from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.worker import Worker
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Plan
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

SETTINGS = {
    "method": "fedavg",
    "data.limit": 200,
    "partition.clients": 2,
    "partition.scheme": "iid",
    "train.device": "cpu",
    "evaluate.every": 0,
}
MODELS: dict[str, dict[str, object]] = {
    "resnet18": {"model.name": "resnet18", "data.image-size": 32},
    "tiny": {"model.name": "convnet", "data.limit": 20},  # next to no training
}


def train_alone(experiment: Experiment, folder: Path) -> list[float]:
    """Return the seconds of each round of the bare training loop, on one site's data."""
    torch.set_num_threads(experiment.train.threads)
    site = SiteSettings(name=folder.name, data=str(folder))
    worker = Worker(RunSetup(start="alone", experiment=experiment), site)
    model = worker.model(None, {})
    examples = worker.examples((site.name,), "train")
    seconds = []
    for number in range(experiment.rounds):
        start = time.perf_counter()
        train(model, examples, Plan(experiment.train, number))
        seconds.append(time.perf_counter() - start)
    return seconds


def both_alone(experiment: Experiment, root: Path) -> list[float]:
    """Return the slower site's seconds in each timed round."""
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        sites = pool.map(partial(train_alone, experiment), sorted((root / "sites").iterdir()))
    return list(map(max, *sites))[1:-1]


def deployed(kind: type[Deployment], experiment: Experiment, root: Path) -> list[float]:
    """Return the seconds from one round's line to the next, checkpoints included."""
    with kind(root, Network()) as deployment:
        deployment.submit()
        ends = []
        for number in range(1, experiment.rounds):  # the last round also evaluates
            wait_until(partial(has_rounds, deployment, number), f"round {number}")
            ends.append(time.perf_counter())
    return [later - earlier for earlier, later in pairwise(ends)]


def has_rounds(deployment: Deployment, count: int) -> bool:
    """Return whether the run has logged so many rounds."""
    return len(deployment.rounds()) >= count


def main() -> None:
    """Print a row for training alone, and one for each kind of deployment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds")
    parser.add_argument("--model", choices=MODELS, default="resnet18")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    args = parser.parse_args()
    settings = SETTINGS | MODELS[args.model] | {"rounds": args.rounds + 2}
    experiment = make_experiment(read_tables(None, settings))
    ways: dict[str, Callable[[Experiment, Path], list[float]]] = {
        "training alone": both_alone,
        **{mode: partial(deployed, MODES[mode]) for mode in args.modes},
    }
    print(f"{'':16}{'median':>8}{'least':>8}{'most':>8}{'added':>8}")
    medians = []
    for name, measure in ways.items():
        with tempfile.TemporaryDirectory() as root:
            write_sites(experiment, Path(root))
            seconds = measure(experiment, Path(root))
        medians.append(median(seconds))
        figures = (medians[-1], min(seconds), max(seconds), medians[-1] - medians[0])
        print(f"{name:16}" + "".join(f"{figure:8.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
