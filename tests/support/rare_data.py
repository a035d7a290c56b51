"""A rare finding at three hospitals, with two images a patient."""

import csv

import numpy as np
from PIL import Image

SITES = ("east", "north", "west")


def write_rare_finding(root, patients=300, seed=0, split=None):
    """A manifest. One patient in eight has the finding, which shows faintly in a corner."""
    rng, rows = np.random.default_rng(seed), []
    root.mkdir(parents=True)
    for patient in range(patients):
        ill = patient % 8 == 0
        shared = rng.normal(100, 25, (8, 8))
        shared[:4, :4] += 16 * ill
        for name in (f"{patient}a.png", f"{patient}b.png"):
            pixels = (shared + rng.normal(0, 8, (8, 8))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name)
            row = {"path": name, "label": "cancer" if ill else "mole", "site": SITES[patient % 3]}
            rows.append(row | {"group": f"p{patient}"} | ({"split": split} if split else {}))
    with (root / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return root / "rows.csv"


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def study(source):
    return {"data.source": source, "partition.scheme": "column", "data.validation": 0.3}
