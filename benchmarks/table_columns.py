"""Seconds to read a wide table and to run on it, for some columns and for ten times as many."""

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

ROWS = 60


def write_table(file: Path, width: int) -> Path:
    """Write four columns of numbers to each one of categories."""
    rng = np.random.default_rng(0)
    columns = {
        f"x{n}": rng.normal(size=ROWS).round(3) if n % 5 else rng.choice(list("abc"), ROWS)
        for n in range(width)
    }
    pyarrow.csv.write_csv(pa.table(columns | {"label": np.arange(ROWS) % 2}), file)
    return file


def measure(file: Path) -> tuple[float, float]:
    """Return the seconds to read the table for ten clients, and those of a whole run."""
    settings = {"data.source": str(file), "train.device": "cpu"}
    start = time.process_time()
    build_federation(make_experiment(read_tables(None, settings)))
    read = time.process_time()
    api.run(None, settings, out=file.with_suffix(""), engine="inline")
    return read - start, time.process_time() - read


def main() -> None:
    """Print the seconds at both widths."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, default=100)
    columns = parser.parse_args().columns
    with tempfile.TemporaryDirectory() as folder:
        widths = (5, columns, 10 * columns)  # the first pays for the imports
        _, few, many = (measure(write_table(Path(folder, f"{n}.csv"), n)) for n in widths)
    for what, less, more in zip(("reading", "the run"), few, many, strict=True):
        print(f"{what:10}{less:7.2f} s{more:7.2f} s{more / less:6.1f} times")


if __name__ == "__main__":
    main()
