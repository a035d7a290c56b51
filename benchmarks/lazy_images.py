"""Peak memory and disk of a run on a folder of 224-pixel images, and on ten times as many."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from fedmeadow.common.cache_folder import CACHE_VARIABLE

SIDE = 224


def tiny(num_classes: int, in_channels: int) -> nn.Module:
    """Return a model so small that the data decides the memory."""
    patches = nn.Conv2d(in_channels, 8, 32, stride=32)
    pooled = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(patches, *pooled, nn.Linear(8, num_classes))


def write_images(root: Path, count: int) -> None:
    """Write smooth random JPEG files into ten class folders."""
    rng = np.random.default_rng(0)
    for number in range(count):
        file = root / str(number % 10) / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        coarse.resize((SIDE, SIDE), Image.Resampling.BILINEAR).save(file)


def measure(source: Path, settings: list[str]) -> str:
    """Run one round in a process of its own, with an empty cache, and say what that took."""
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"data.source={source}", "model.name=lazy_images:tiny", "rounds=1", *settings]
        command = [sys.executable, "-m", "fedmeadow", "run", "--engine", "inline"]
        command += ["--out", f"{folder}/run", *(word for key in keys for word in ("--set", key))]
        child = subprocess.Popen(
            command,
            cwd=Path(__file__).parent,
            env=os.environ | {CACHE_VARIABLE: f"{folder}/cache"},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("The run failed.")
        disk = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    memory = usage.ru_maxrss * 1024  # as Linux counts it
    seconds = usage.ru_utime + usage.ru_stime
    return f"{memory / 1e6:7.0f} MB of memory{disk / 1e6:9.1f} MB on disk{seconds:6.0f} CPU seconds"


def main() -> None:
    """Print a row for each number of images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for count in (arguments.images, 10 * arguments.images):
        with tempfile.TemporaryDirectory() as folder:
            write_images(Path(folder), count)
            print(f"{count:7,} images{measure(Path(folder), arguments.set)}", flush=True)


if __name__ == "__main__":
    main()
