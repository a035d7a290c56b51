"""Seconds a round: FedMeadow, plain Flower, pfl and the bare loop, taking turns on the CPU."""

import argparse
import json
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median

import joblib
import numpy as np
import peer
import torch
from machines import free_port
from timing import WORKLOADS, time_rounds

from fedmeadow.common.arrays import Array
from fedmeadow.common.cache_folder import cache_folder
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.device import CPU, pick_precision
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.common.models.build import build_model
from fedmeadow.launch.environment import KEEP_MEMORY, offline_environment
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment

HERE = Path(__file__).parent
PFL = "pfl==0.6.0"
ROUNDS = {"silo": 5, "device": 13, "resnet": 3}  # the first is not timed
_TESTS = 1000


def export(name: str, source: str, folder: Path, workers: int) -> tuple[torch.Tensor, Array]:
    """Write the workload for the other entrants, and return test images with their labels."""
    experiment = make_experiment(read_tables(WORKLOADS / f"{name}.toml", {"data.source": source}))
    federation = build_federation(experiment)
    train = experiment.train
    pool = federation.pool
    hands = [holding.train for holding in federation.clients.values()]

    def normalised(rows: Array) -> Array:
        return np.ascontiguousarray(pool.inputs(rows).transpose(0, 3, 1, 2), np.float32) / 127.5 - 1

    np.save(folder / "images.npy", np.stack(list(map(normalised, hands))))
    np.save(folder / "labels.npy", np.stack([pool.labels[hand] for hand in hands]))
    np.savez(folder / "start.npz", *build_model(pool.spec).arrays().values())
    sizes = {
        "clients": len(hands),
        "cohort": round(train.fraction * len(hands)),
        "workers": workers,
    }
    steps: dict[str, object] = {
        "batch": train.batch_size,
        "lr": train.lr,
        "rounds": ROUNDS.get(name),
    }
    steps |= {"every": experiment.evaluate.every, "device": "cpu"}
    if experiment.evaluate.every:
        np.save(folder / "test-images.npy", normalised(federation.test))
        np.save(folder / "test-labels.npy", pool.labels[federation.test])
    (folder / "workload.json").write_text(
        json.dumps({"model": experiment.model.name} | sizes | steps)
    )
    tests = federation.test[:_TESTS]
    return torch.from_numpy(normalised(tests)), pool.labels[tests]


def pfl_python() -> Path:
    """Return a Python that has pfl: this one, or one of its own that borrows this one's PyTorch."""
    if find_spec("pfl"):
        return Path(sys.executable)
    home = cache_folder() / PFL.replace("==", "-")
    python = home / "bin" / "python"
    ready = home / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PFL], check=True)
        ready.touch()
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


def run_peer(folder: Path, command: list[object], environments: list[dict[str, str]]) -> None:
    """Run the command once for each environment, side by side."""
    with (folder / "log").open("w+") as log:
        processes = [
            subprocess.Popen(
                list(map(str, command)),
                env=offline_environment(folder) | variables,
                stdout=log,
                stderr=log,
            )
            for variables in environments
        ]
        if any([process.wait() for process in processes]):  # noqa: C419  (wait for all)
            sys.exit((folder / "log").read_text())


def run_pfl(folder: Path, processes: int, threads: int, precision: str, step: str) -> None:
    """Run pfl on the folder's workload."""
    addresses = ",".join([f"127.0.0.1:{free_port()}"] * processes)
    shared = {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    team = {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    ranks = [team | {"PFL_WORKER_RANK": str(rank)} for rank in range(processes)]
    command: list[object] = [pfl_python(), HERE / "plain_pfl.py", folder, precision, step]
    shared |= KEEP_MEMORY if step == "tuned" else {}
    run_peer(
        folder, command, [shared | variables for variables in (ranks if processes > 1 else [{}])]
    )


def run_fedmeadow(
    name: str, source: str, folder: Path, workers: int, changes: dict[str, object]
) -> None:
    """Run FedMeadow on a workload, and hand in its result as the others do."""
    settings = {"data.source": source, **changes}
    with tempfile.TemporaryDirectory() as out:
        seconds = time_rounds(name, settings, ROUNDS[name], Path(out), workers)
        np.savez(
            folder / "end.npz", *Checkpoint.load(RunFolder(Path(out)).checkpoint).model.values()
        )
    (folder / "seconds.json").write_text(json.dumps(seconds))


def entrants(name: str, source: str, folder: Path, workers: int) -> dict[str, Callable[[], None]]:
    """Return a function that runs each entrant, by its title."""
    plain: list[object] = [sys.executable, HERE / "plain_flower.py", folder]
    best = pick_precision("auto", CPU)
    pfl = f"pfl, {workers} processes"
    found: dict[str, Callable[[], None]] = {
        "plain Flower, fp32": partial(run_peer, folder, plain, [{}]),
        "pfl, one process, fp32": partial(run_pfl, folder, 1, workers, "fp32", "plain"),
        f"{pfl}, fp32": partial(run_pfl, folder, workers, 1, "fp32", "plain"),
        f"{pfl}, tuned, {best}": partial(run_pfl, folder, workers, 1, best, "tuned"),
    }
    ours = partial(run_fedmeadow, name, source, folder, workers)
    for precision in dict.fromkeys(["fp32", best]):
        bare: list[object] = [sys.executable, HERE / "bare_loop.py", folder, precision]
        found[f"bare loop, {precision}"] = partial(run_peer, folder, bare, [KEEP_MEMORY])
    found["FedMeadow, fp32, direct"] = partial(
        ours, {"train.precision": "fp32", "train.winograd": False}
    )
    if best != "fp32":
        found["FedMeadow, fp32"] = partial(ours, {"train.precision": "fp32"})
    found[f"FedMeadow, defaults, {best}"] = partial(ours, {})
    return found


@torch.no_grad()
def race(name: str, source: str, workers: int, turns: int, only: str) -> None:
    """Run the entrants in turns on one workload, and print their table."""
    seconds: dict[str, list[float]] = {}
    accuracies: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as temp:
        folder = Path(temp)
        images, labels = export(name, source, folder, workers)
        for title, run in [*entrants(name, source, folder, workers).items()] * turns:
            if not re.search(only, title):
                continue
            (folder / "seconds.json").unlink(missing_ok=True)
            run()
            seconds.setdefault(title, []).extend(json.loads((folder / "seconds.json").read_text()))
            if (folder / "end.npz").exists():
                model = peer.start(temp, "end.npz").eval()
                guesses = torch.cat([model(batch).argmax(1) for batch in images.split(100)])
                accuracies.setdefault(title, []).append((guesses.numpy() == labels).mean())
                (folder / "end.npz").unlink()
    ours = median([*seconds.values()][-1])
    print(f"{name:32}{'median s':>10}{'range':>14}{'over the last':>15}{'accuracy':>10}")
    for title, times in seconds.items():
        spread = f"{min(times):.2f}-{max(times):.2f}"
        accuracy = f"{fmean(accuracies[title]):.1%}" if title in accuracies else "n/a"
        print(
            f"{title:32}{median(times):10.2f}{spread:>14}{median(times) / ours:15.2f}{accuracy:>10}"
        )
    print(flush=True)


def main() -> None:
    """Race the entrants on each workload."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(ROUNDS), default=list(ROUNDS))
    parser.add_argument("--source", default="cifar10", help="CIFAR-10, by name or on disk")
    parser.add_argument("--workers", type=int, default=joblib.cpu_count())
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--only", default="", help="the entrants whose title matches this pattern")
    args = parser.parse_args()
    for name in args.workloads:
        race(name, args.source, args.workers, args.turns, args.only)


if __name__ == "__main__":
    main()
