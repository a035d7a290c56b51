"""FedPW's time and peak memory for one round of ResNet-18 updates, by the size of the cohort."""

import argparse
import multiprocessing
import resource
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Layout
from fedmeadow.common.modalities.images.spec import ImageSpec
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.contribution import Contribution, Delta
from fedmeadow.common.training.plan import TRAIN_LOSS
from fedmeadow.strategies.aggregation.aggregator import Aggregation
from fedmeadow.strategies.registry import make_part

AUTHORS = {"consensus": "product", "mask-rate": 0.8}
SPEC = ModelSpec(
    architecture="resnet18",
    classes=tuple("0123456789"),
    inputs=ImageSpec(channels=3, image_size=32),
)


def measure(clients: int, folder: Path | None) -> tuple[float, float, float]:
    """Return the seconds, and the peak bytes before and after. Making updates is not timed."""
    model = build_model(SPEC).arrays()
    fedpw = make_part("fedpw", AUTHORS)
    rng = np.random.default_rng(0)
    idle = peak_bytes()
    seconds = 0.0
    for number, cohort in enumerate((2, clients), start=1):  # the first round masks nothing
        with closing(Aggregation([fedpw], model, number, clients, scratch=folder)) as aggregation:
            seconds = 0.0
            for client in range(cohort):
                reply = {
                    name: a + 0.01 * (rng.random(a.shape, np.float32) - 0.5) if a.ndim else a
                    for name, a in model.items()
                }
                delta = Delta(reply, model, Layout.guess(model))
                loss = {TRAIN_LOSS: rng.uniform(0.5, 2)}
                start = time.perf_counter()
                aggregation.add(Contribution(f"client-{client}", delta, 100, 100, {}, loss))
                seconds += time.perf_counter() - start
            start = time.perf_counter()
            model, _ = aggregation.result()
            seconds += time.perf_counter() - start
    return seconds, idle, peak_bytes()


def peak_bytes() -> float:
    """Return the most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    """Print a row for each size of cohort."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--folder", type=Path, help="where updates spill: 45 MB a client")
    args = parser.parse_args()
    print(f"{'clients':>8}{'seconds':>9}{'ratio':>7}{'idle MB':>9}{'peak MB':>9}{'ratio':>7}")
    results = []
    for clients in args.clients:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # a fresh peak for each
            results.append(pool.apply(measure, (clients, args.folder)))
        first_seconds, _, first_peak = results[0]
        seconds, idle, peak = results[-1]
        print(
            f"{clients:8}{seconds:9.1f}{seconds / first_seconds:7.2f}"
            f"{idle / 1e6:9.0f}{peak / 1e6:9.0f}{peak / first_peak:7.2f}"
        )


if __name__ == "__main__":
    main()
