"""Seconds to read, decode and deal a number of image files and ten times as many."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from fedmeadow.common.cache_folder import CACHE_VARIABLE
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.federation.federation import build_federation


def write_images(root: Path, count: int) -> None:
    """Write random images into class folders, and a manifest of them."""
    rng = np.random.default_rng(0)
    rows = ["path,label,group"]
    for number in range(count):
        file = root / "folders" / str(number % 10) / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(file)
        rows.append(f"{file.relative_to(root)},{number % 10},{number // 3}")
    (root / "manifest.csv").write_text("\n".join(rows))


def load(source: Path) -> float:
    """Return the seconds that building a federation takes, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ[CACHE_VARIABLE] = cache
        start = time.perf_counter()
        build_federation(Experiment(data=Data(source=str(source))))
        return time.perf_counter() - start


def main() -> None:
    """Print a row for class folders, and one for a manifest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as folder:
        roots = {count: Path(folder) / str(count) for count in (images, 10 * images)}
        for count, root in roots.items():
            write_images(root, count)
        for kind in ("folders", "manifest.csv"):
            few, many = (min(load(root / kind) for _ in range(2)) for root in roots.values())
            print(f"{kind:14}{few:7.2f} s{many:7.2f} s{many / few:6.1f} times")


if __name__ == "__main__":
    main()
