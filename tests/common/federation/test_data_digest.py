"""What tells one pool of data from another."""

import shutil

import numpy as np
from helpers import federation_of, write_class_folders

PIXELS = np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8)
LABELS = np.arange(12) % 2
COLUMN = {"partition.scheme": "column"}


def pool_of(source, changes=None):
    return federation_of({"data.source": source} | (changes or {})).pool


def test_the_arrangement_tells_splits_and_class_names_apart(tmp_path):
    def split_at(row):
        return {
            "x": PIXELS[:row],
            "y": LABELS[:row],
            "x_test": PIXELS[row:],
            "y_test": LABELS[row:],
        }

    whole, pools = {"x": PIXELS, "y": LABELS}, []
    named = [whole | {"classes": names} for names in (["a", "b"], ["b", "a"])]
    for number, arrays in enumerate([whole, split_at(8), split_at(10), *named]):
        np.savez(tmp_path / f"{number}.npz", **arrays)
        pools.append(pool_of(tmp_path / f"{number}.npz"))
    assert len({pool.digest for pool in pools}) == 1
    assert len({pool.arrangement for pool in pools}) == 5


def test_the_arrangement_has_the_names_of_sites_but_not_of_folders_or_domains(tmp_path):
    for site in ("north", "south"):
        write_class_folders(tmp_path / "here" / site, {"cat": 5, "dog": 5})
    there = shutil.copytree(tmp_path / "here", tmp_path / "there")
    before = pool_of(tmp_path / "here", COLUMN).arrangement
    assert pool_of(there, COLUMN).arrangement == before
    (there / "north").rename(there / "northern")
    assert pool_of(there, COLUMN).arrangement != before
    domains = [tmp_path / "here/north", there / "south"], [there / "northern", there / "south"]
    assert len({pool_of(sources).arrangement for sources in domains}) == 1
