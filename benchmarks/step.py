"""Milliseconds a training step, on the GPU if there is one. It needs no data and no Flower."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import bare_loop
import peer
import torch

from fedmeadow.common.config.settings import Precision, Train
from fedmeadow.common.device import pick_device, pick_precision
from fedmeadow.common.modalities.images.spec import ImageSpec
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Plan

CASES = [("cnn", 10), ("cnn", 50), ("resnet18", 50)]


def bare(name: str, examples: Examples, size: int, precision: str) -> Callable[[], object]:
    """Return a function that trains one epoch in plain PyTorch."""
    model = peer.make_model(name, pool_first=True).to(examples.device)
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
    assert isinstance(examples.inputs, torch.Tensor)
    images = (examples.inputs / 127.5 - 1).permute(0, 3, 1, 2)

    def epoch() -> None:
        for inputs, labels in zip(images.split(size), examples.labels.split(size), strict=True):
            bare_loop.step(model, optimiser, inputs, labels, precision)

    return epoch


def ours(
    name: str, examples: Examples, size: int, precision: Precision, graphs: bool
) -> Callable[[], object]:
    """Return a function that trains one epoch in FedMeadow's loop."""
    spec = ModelSpec(
        architecture=name, classes=tuple("0123456789"), inputs=ImageSpec(channels=3, image_size=32)
    )
    settings = Train(
        batch_size=size, lr=0.01, momentum=0.0, precision=precision, cuda_graphs=graphs
    )
    return partial(train, build_model(spec, device=examples.device), examples, Plan(settings, 0))


def main() -> None:
    """Print a row for each model, batch size and entrant."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="a client")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = pick_device("auto")
    print(torch.cuda.get_device_name() if device.type == "cuda" else device, torch.__version__)
    for name, size in CASES:
        images = torch.randint(256, (args.steps * size, 32, 32, 3), dtype=torch.uint8)
        examples = Examples(images.to(device), torch.randint(10, (len(images),), device=device))
        entrants = {}
        precisions: list[Precision] = ["fp32", pick_precision("auto", device)]
        for precision in dict.fromkeys(precisions):
            entrants[f"bare loop, {precision}"] = bare(name, examples, size, precision)
            title = f"FedMeadow, {precision}"
            entrants[title] = ours(name, examples, size, precision, graphs=False)
            if device.type == "cuda":
                entrants[f"{title}, graphs"] = ours(name, examples, size, precision, graphs=True)
        times: dict[str, list[float]] = {title: [] for title in entrants}
        for title, epoch in [*entrants.items()] * (args.turns + 1):
            start = time.perf_counter()
            epoch()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times[title].append(1e3 * (time.perf_counter() - start) / args.steps)
        for title, (_warming, *timed) in times.items():
            spread = f"{min(timed):.2f}-{max(timed):.2f}"
            print(f"{name:9} batch {size:3} {title:26}{median(timed):9.2f}{spread:>16}", flush=True)


if __name__ == "__main__":
    main()
