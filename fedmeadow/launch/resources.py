"""How many workers to start, and what each may use."""

import math
import os
from pathlib import Path

from pydantic import BaseModel

from fedmeadow.common.config.settings import MOST_CLIENTS, Experiment

# Small models leave a GPU idle between kernels; each further worker costs a CUDA context.
WORKERS_PER_GPU = 2
_MOST_WORKERS = 32  # Flower's simulation keeps no more than these busy


class Resources(BaseModel, frozen=True):
    workers: int
    gpus: int
    threads: int = 1  # a worker
    cluster: str = ""  # the address of a Ray that is running already
    may_use_gpus: bool = True

    @property
    def gpu_share(self) -> float:
        """A share that fits a whole number of times on a card: Ray never spans two."""
        return math.floor(1e4 / math.ceil(self.workers / self.gpus)) / 1e4 if self.gpus else 0.0


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores of this process's affinity mask, or fewer if a container's quota says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
        except (OSError, ValueError):  # no such controller, or a quota of "max"
            continue
        if quota > 0:
            return max(min(cores or 1, quota // period), 1)
    return cores or 1


def size_workers(
    experiment: Experiment, cores: int, gpus: int, wanted: int | None, cluster: str = ""
) -> Resources:
    """A cluster's own size is found on joining it."""
    by_site = experiment.partition.scheme == "column"  # then the data decides how many
    clients = MOST_CLIENTS if by_site else experiment.partition.clients
    train = experiment.train
    fitting = max(cores // train.threads, 1)
    if gpus:
        fitting = min(fitting, gpus * WORKERS_PER_GPU)
    elif train.device == "mps":  # a Mac has one GPU, which Ray does not count
        fitting = min(fitting, WORKERS_PER_GPU)
    return Resources(
        workers=min(wanted or (clients if cluster else fitting), clients, _MOST_WORKERS),
        gpus=gpus,
        threads=train.threads,
        cluster=cluster,
        may_use_gpus=train.device != "cpu",
    )
