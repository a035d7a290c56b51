"""One site of five has wrong labels and eight times the examples. What does that cost?

The four honest sites are the same in both runs. The fifth is like them in the clean run. In the
other it is larger, and calls each class by the next one's name. The test labels are right.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

from fedmeadow import api
from fedmeadow.common.config.file import parse_overrides, read_tables
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.strategies.experiment import make_experiment

SITES = 5
TIMES = 8
WRONG = "site-4"


def write_sites(file: Path, source: str, each: int, seed: int, wrong: bool) -> Path:
    """Write the five sites as one .npz file, and return its path."""
    settings = {"data.source": source, "partition.scheme": "iid", "partition.clients": 1}
    whole = build_federation(make_experiment(read_tables(None, settings)))
    [holding] = whole.clients.values()
    rng = np.random.default_rng(seed)
    size = each * (SITES - 1 + (TIMES if wrong else 1))
    train = rng.permutation(holding.train)[:size]
    test = whole.test
    if len(train) < size:
        raise SystemExit(f"{source} has fewer than {size:,} training examples.")
    homes = np.minimum(np.arange(size) // each, SITES - 1)
    pool = whole.pool
    names = np.array([f"site-{number}" for number in range(SITES)])
    shifted = wrong & (names[homes] == WRONG)
    np.savez(
        file,
        x_train=pool.inputs(train),
        y_train=(pool.labels[train] + shifted) % len(pool.spec.classes),
        site_train=names[homes],
        x_test=pool.inputs(test),
        y_test=pool.labels[test],
        site_test=names[np.arange(len(test)) % SITES],
    )
    return file


def main() -> None:
    """Print each method's accuracy with a clean fifth site, and with a wrong one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="digits")
    parser.add_argument("--each", type=int, default=115, help="examples at an honest site")
    parser.add_argument("--methods", default="fedavg,median")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    settings = {"partition.scheme": "column", "evaluate.every": 0} | parse_overrides(args.set)
    for method in args.methods.split(","):
        for wrong in (False, True):
            summaries = []
            for seed in range(args.seeds):
                with tempfile.TemporaryDirectory() as scratch:
                    file = write_sites(Path(scratch, "x.npz"), args.source, args.each, seed, wrong)
                    run = settings | {"method": method, "seed": seed, "data.source": str(file)}
                    summaries.append(api.run(None, run, out=Path(scratch, "run"), engine="inline"))
            scores = [100 * summary["accuracy"] for summary in summaries]
            named = [[far["name"] for far in summary["outliers"]] for summary in summaries]
            print(
                f"{method}, {'wrong' if wrong else 'clean'}: {fmean(scores):.1f} "
                f"{np.round(scores, 1)}, named {named}",
                flush=True,
            )


if __name__ == "__main__":
    main()
