"""A source's own validation split is the clients', and changes nothing that they train."""

import numpy as np
import pytest
from data_files import load, pictures, png, write_parquet, write_source
from helpers import QUICK, assert_same, quick_run, weights

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.federation.federation import build_site
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

IMAGES, LABELS = pictures(40), np.arange(40) % 2
ROWS = {"train": range(20), "validation": range(20, 32), "test": range(32, 40)}


def write(root, kind, splits=tuple(ROWS)):
    root.mkdir()
    rows = {split: list(ROWS[split]) for split in splits}
    if kind == "manifest":
        used, names = zip(*((row, split) for split in rows for row in rows[split]), strict=True)
        sites = [f"s{row // 2 % 2}" for row in used]
        return write_source(root, kind, LABELS[[*used]], IMAGES[[*used]], split=names, site=sites)
    if kind == "npz":
        arrays = {f"x_{split}": IMAGES[own] for split, own in rows.items()}
        np.savez(root / "a.npz", **arrays, **{f"y_{s}": LABELS[own] for s, own in rows.items()})
    for split, own in rows.items():
        if kind in ("parquet", "hub"):
            write_parquet(root / f"{split}.parquet", IMAGES[own], LABELS[own])
        for row in own if kind == "folders" else ():
            (folder := root / split / str(LABELS[row])).mkdir(parents=True, exist_ok=True)
            (folder / f"{row}.png").write_bytes(png(IMAGES[row]))
    return f"hf:{root}" if kind == "hub" else str(root)


@pytest.mark.parametrize("kind", ["folders", "manifest", "npz", "parquet", "hub"])
def test_it_is_dealt_whole_and_leaves_the_digests_and_the_training_alone(tmp_path, kind):
    changes = {"partition.clients": 3, "data.image-size": 8}
    whole = load(write(tmp_path / "a", kind), changes)
    without = load(write(tmp_path / "b", kind, ("train", "test")), changes)
    assert whole.pool.digest == without.pool.digest
    assert whole.pool.arrangement == without.pool.arrangement
    for name, own in whole.clients.items():
        assert own.train.tolist() == without.clients[name].train.tolist()
    rows = np.concatenate([own.validation for own in whole.clients.values()])
    held = zip(whole.pool.inputs(rows), whole.pool.labels[rows], strict=True)
    assert sorted((image.tobytes(), label) for image, label in held) == sorted(
        (IMAGES[row].tobytes(), LABELS[row]) for row in ROWS["validation"]
    )


def test_a_run_scores_it_and_trains_the_same_model(tmp_path):
    changes = {"partition.scheme": "column", "rounds": 1, "method": "fedavg"}
    sources = (
        write(tmp_path / "a", "manifest"),
        write(tmp_path / "b", "manifest", ("train", "test")),
    )
    whole, without = (
        quick_run(tmp_path / str(n), changes | {"data.source": s}) for n, s in enumerate(sources)
    )
    assert (whole["validation_accuracy"] is None, without["validation_accuracy"]) == (False, None)
    assert_same(weights(tmp_path / "0"), weights(tmp_path / "1"))


def test_a_rehearsals_site_gets_its_own_beside_the_share_that_it_holds_out(tmp_path):
    changes = {"data.source": write(tmp_path / "a", "manifest"), "partition.scheme": "column"}
    experiment = make_experiment(read_tables(None, QUICK | changes | {"data.validation": 0.2}))
    write_sites(experiment, tmp_path / "out")
    own = experiment.changed(data=experiment.data.changed(source=str(tmp_path / "out/sites/s1")))
    holding = build_site(own, "s1", None).clients["s1"]
    assert (len(holding.train), len(holding.validation), len(holding.test)) == (8, 2 + 6, 4)


def test_examples_that_would_mislead_are_left_out_and_counted(tmp_path):
    splits = ["train"] * 4 + ["test"] * 2 + ["val"] * 3
    groups = [*"abcdef", "a", "g", "h"]
    source = write_source(tmp_path, "manifest", [*"xyxyxy", *"xzy"], split=splits, group=groups)
    federation = load(source)
    assert federation.pool.spec.classes == ("x", "y")
    assert federation.pool.labels[federation.clients["client-0"].validation].tolist() == [1]
    assert "1 of a class that no other split has, 1 of a group that" in "".join(federation.notes)
