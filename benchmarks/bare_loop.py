"""The limit: a round's steps, shared among processes, with no federation at all."""

import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier

import peer
import torch
from torch import Tensor, nn


def step(
    model: nn.Module, optimiser: torch.optim.SGD, images: Tensor, labels: Tensor, precision: str
) -> None:
    """Make one step of plain PyTorch."""
    with torch.autocast(images.device.type, torch.bfloat16, enabled=precision == "bf16"):
        loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def work(folder: str, precision: str, rank: int, together: Barrier) -> None:
    """Train one process's share of each cohort, and wait for the others after each round."""
    torch.set_num_threads(1)
    settings = peer.workload(folder)
    clients = peer.partitions(folder)
    ends = []
    model = peer.start(folder, pool_first=True).to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=settings["lr"], fused=True)
    mine = [
        (images.contiguous(memory_format=torch.channels_last), labels)
        for images, labels in clients[rank : settings["cohort"] : settings["workers"]]
    ]
    for _ in range(settings["rounds"]):
        for images, labels in mine:
            for batch in zip(
                images.split(settings["batch"]), labels.split(settings["batch"]), strict=True
            ):
                step(model, optimiser, batch[0], batch[1], precision)
        together.wait()
        ends.append(time.perf_counter())
    if rank == 0:
        peer.hand_in(folder, ends, None)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    count = peer.workload(sys.argv[1])["workers"]
    barrier = context.Barrier(count, timeout=3600)
    processes = [
        context.Process(target=work, args=(*sys.argv[1:], n, barrier)) for n in range(count)
    ]
    for process in processes:
        process.start()
    while any(process.is_alive() for process in processes):
        time.sleep(0.5)
        if any(process.exitcode for process in processes):
            barrier.abort()
    sys.exit(any(process.exitcode for process in processes))
