"""Seconds to read a table and to run on it, for a number of rows and for ten times as many."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.strategies.experiment import make_experiment


def write_table(file: Path, count: int) -> Path:
    """Write twelve numbers, some missing, and eight categories. Two numbers interact."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(12, count)).round(4)
    codes = rng.integers(6, size=(8, count))
    risk = numbers[0] + 2 * numbers[1] * numbers[2] + (codes[0] == 1) + rng.logistic(size=count)
    columns = {f"x{n}": pa.array(x, mask=rng.random(count) < 0.02) for n, x in enumerate(numbers)}
    columns |= {f"c{n}": np.array(list("abcdef"))[code] for n, code in enumerate(codes)}
    columns |= {"label": (risk > 0).astype(int), "site": rng.choice(list("ABCD"), count)}
    pyarrow.csv.write_csv(pa.table(columns), file)
    return file


def measure(file: Path) -> tuple[float, float, float]:
    """Return the seconds to read the table, those of the rest of a run, and its AUROC."""
    settings = {"data.source": str(file), "partition.scheme": "column", "train.device": "cpu"}
    start = time.process_time()
    build_federation(make_experiment(read_tables(None, settings)))
    read = time.process_time()
    summary = api.run(None, settings, out=file.with_suffix(""), engine="inline")
    return read - start, time.process_time() - read, summary["auroc"]


def main() -> None:
    """Print the seconds and the AUROC at both sizes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        counts = (200, rows, 10 * rows)  # the first pays for the imports
        _, few, many = (measure(write_table(Path(folder, f"{n}.csv"), n)) for n in counts)
    for what, less, more in zip(("reading", "the run"), few, many, strict=False):
        print(f"{what:10}{less:7.2f} s{more:7.2f} s{more / less:6.1f} times")
    print(f"{'AUROC':10}{few[2]:7.3f}  {many[2]:7.3f}")


if __name__ == "__main__":
    main()
