"""How many workers to start, and what each may use."""

import math

from pydantic import BaseModel

from fedmeadow.common.config.settings import MOST_CLIENTS, Experiment

# Small models leave a GPU idle between kernels; each further worker costs a CUDA context.
WORKERS_PER_GPU = 2
_MOST_WORKERS = 32  # Flower's simulation keeps no more than these busy


class Resources(BaseModel, frozen=True):
    """The workers of a simulation, and what they may use."""

    workers: int
    gpus: int
    threads: int = 1  # of each worker
    cluster: str = ""  # the address of a Ray that is running already
    may_use_gpus: bool = True
    card: int | None = None  # the one to use, of those that this process sees

    @property
    def gpu_share(self) -> float:
        """A worker's share of a GPU. It fits a card a whole number of times, as Ray spans none."""
        if not self.gpus:
            return 0.0
        return math.floor(1e4 / math.ceil(self.workers / self.gpus)) / 1e4


def size_workers(
    experiment: Experiment, cores: int, gpus: int, wanted: int | None, cluster: str = ""
) -> Resources:
    """Return resources for `wanted` workers, or for as many as the cores and the GPUs hold.

    On a cluster this is an upper bound, since its size is found only on joining it.
    """
    by_site = experiment.partition.scheme in ("auto", "column")  # the data may decide how many
    clients = MOST_CLIENTS if by_site else experiment.partition.clients
    train = experiment.train
    fitting = max(cores // train.threads, 1)
    number = train.device.partition(":")[2]
    if number:
        gpus = 1
    if gpus:
        fitting = min(fitting, clients, gpus * WORKERS_PER_GPU)
        if fitting > gpus:  # Ray fills a card before the next, so a remainder would leave some idle
            fitting -= fitting % gpus
    elif train.device == "mps":  # a Mac has one GPU, which Ray does not count
        fitting = min(fitting, WORKERS_PER_GPU)
    return Resources(
        workers=min(wanted or (clients if cluster else fitting), clients, _MOST_WORKERS),
        gpus=gpus,
        threads=train.threads,
        cluster=cluster,
        may_use_gpus=train.device != "cpu",
        card=int(number) if number else None,
    )
