"""A run never goes on with other data than it began with, and a comparison never mixes two."""

import csv
import shutil
import sys

import numpy as np
import pytest
from helpers import QUICK, interrupted, quick_run, stop_after, write_class_folders
from tampering import skew_sites
from threaded_sites import NAMES, Crash

from fedmeadow import api
from fedmeadow.common.errors import InputError, RunError

PIXELS = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
LABELS = np.arange(60) % 2


def split_at(file, row, classes=("a", "b")):
    train, test = slice(row), slice(row, None)
    arrays = {
        "x": PIXELS[train],
        "y": LABELS[train],
        "x_test": PIXELS[test],
        "y_test": LABELS[test],
    }
    np.savez(file, **arrays, classes=classes)
    return {"data.source": str(file), "partition.scheme": "iid"}


def compare(out, methods, changes=None, **keywords):
    settings = QUICK | {"rounds": 1} | (changes or {})
    return api.compare(None, settings, methods=methods, out=out, engine="inline", **keywords)


def stored_rows(out, name="comparison.csv"):
    return list(csv.DictReader((out / name).read_text().splitlines()))


@pytest.mark.parametrize("change", [(30,), (50, ("b", "a"))], ids=["boundary", "names"])
def test_a_moved_boundary_or_other_class_names_are_other_data(tmp_path, change):
    changes = split_at(tmp_path / "data.npz", 50)
    run = interrupted(tmp_path / "run", changes, 2)
    compare(tmp_path / "table", ["fedavg"], changes)
    split_at(tmp_path / "data.npz", *change)
    with pytest.raises(InputError, match="has changed"):
        quick_run(run, changes, resume=True)
    with pytest.raises(InputError, match="has changed"):
        compare(tmp_path / "table", ["fedavg", "fedavg+lda"], changes)
    shutil.rmtree(tmp_path / "table/fedavg/seed-0/checkpoint")
    with pytest.raises(InputError, match="has changed"):
        compare(tmp_path / "table", ["fedavg"], changes)


def test_a_renamed_site_is_other_data(tmp_path):
    for site in ("north", "south"):
        write_class_folders(tmp_path / "data" / site, {"cat": 5, "dog": 5})
    changes = {"data.source": tmp_path / "data", "partition.scheme": "column", "method": "ditto"}
    run = interrupted(tmp_path / "run", changes, 1)
    (tmp_path / "data" / "north").rename(tmp_path / "data" / "northern")
    with pytest.raises(InputError, match="has changed"):
        quick_run(run, changes, resume=True)


def test_a_real_site_that_renames_a_class_is_refused(sites):
    def die_in_round_2(number, _reply):
        if number == 2:
            raise Crash

    skew_sites(sites).join(*NAMES[:2])
    first = sites.join("client-2", meddle=die_in_round_2, returns=False)
    with pytest.raises(KeyboardInterrupt):
        sites.serve({"method": "fedavg"}, on=stop_after(2))
    first.result(60)
    with np.load(file := sites.data["client-2"]) as data:
        np.savez(file, x=data["x"], y=np.where(data["y"] == "9", "99", data["y"]))
    sites.join("client-2", config={"state": str(sites.root / "new container")})
    with pytest.raises(RunError, match="client-2"):
        sites.serve({"method": "fedavg", "faults.grace": 2}, resume=True)
    assert any("client-2 has changed" in note and "class names" in note for note in sites.notes)


def test_two_sites_with_the_same_data_are_named(sites):
    sites.data["client-2"] = sites.data["client-0"]
    sites.join(*NAMES)
    notes = sites.serve({"method": "fedavg", "rounds": 1})["notes"]
    assert any("same data" in note and "client-0, client-2" in note for note in notes)


FACTORY = """
from own_blocks import activation
from torch import nn

def build(num_classes, in_channels):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), activation(), nn.Linear(9, num_classes))
"""


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    def forget():
        for name in ("own_model", "own_blocks"):
            sys.modules.pop(name, None)

    def write(activation):
        (tmp_path / "own_model.py").write_text(FACTORY)
        (tmp_path / "own_blocks.py").write_text(f"from torch.nn import {activation} as activation")
        forget()
        return {"model.name": "own_model:build"}

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    forget()


def test_a_comparison_refuses_runs_of_other_code(tmp_path, own_code):
    compare(tmp_path / "out", ["fedavg"], own_code("ReLU"))
    assert compare(tmp_path / "out", ["fedavg"], own_code("ReLU"), seeds=2)[0]["seeds"] == 2
    with pytest.raises(InputError, match="code of 'own_model:build' has changed"):
        compare(tmp_path / "out", ["fedavg"], own_code("Softplus"), seeds=3)


def test_a_run_that_resumes_with_other_code_says_so_first(tmp_path, own_code):
    run = interrupted(tmp_path / "run", own_code("ReLU"), 1)
    summary = quick_run(run, own_code("Softplus"), resume=True)
    assert summary["notes"][0] == "The code of 'own_model:build' was changed after round 1."


def test_a_comparison_keeps_its_earlier_rows_and_seeds(tmp_path):
    before = compare(tmp_path, ["fedavg", "fedprox"], seeds=2, vary={"fedprox.mu": [0.1, 1]})
    after = compare(tmp_path, ["fedprox"], vary={"fedprox.mu": [1]})
    assert after == [before[2], *before[:2]]
    assert [row["method"] for row in stored_rows(tmp_path)] == ["fedprox", "fedavg", "fedprox"]
    assert "fedprox.mu=0.1" in (tmp_path / "report.html").read_text()


def test_an_earlier_rows_other_setting_gets_a_column(tmp_path):
    compare(tmp_path, ["fedavg"], {"train.lr": 0.01, "train.precision": "auto"})
    table = compare(tmp_path, ["fedprox"], {"train.lr": 0.05, "train.precision": "auto"})
    assert [list(row.items())[:3] for row in table] == [
        [("method", method), ("train.lr", lr), ("seeds", 1)]
        for method, lr in (("fedprox", 0.05), ("fedavg", 0.01))
    ]


def test_rows_of_other_data_are_set_apart_and_not_lost(tmp_path):
    compare(out := tmp_path / "out", ["fedavg"], split_at(tmp_path / "data.npz", 50))
    before, events = stored_rows(out), []
    table = compare(out, ["fedprox"], split_at(tmp_path / "data.npz", 30), report=events.append)
    assert [row["method"] for row in table] == ["fedprox"]
    assert any("fedavg is set apart" in event.get("text", "") for event in events)
    [kept] = out.glob("comparison-*.csv")
    assert stored_rows(out, kept.name) == before


def test_rows_of_another_source_are_set_apart(tmp_path):
    compare(tmp_path / "out", ["fedavg"])
    table = compare(tmp_path / "out", ["fedprox"], split_at(tmp_path / "data.npz", 50))
    assert [row["method"] for row in table] == ["fedprox"]
    assert "It was trained on digits" in (tmp_path / "out" / "report.html").read_text()


def test_rows_whose_limits_leave_clients_unscored_stay_but_are_not_ranked(tmp_path):
    changes = {"model.name": "convnet", "model.widths": [1, 0.5], "data.limit": 100}
    table = compare(tmp_path, ["heterofl"], changes, vary={"model.limits": [[1.0], [1.0, 0.5]]})
    assert [(row["seeds"], row["failed"]) for row in table] == [(1, 0), (1, 0)]
    assert "each setting is ranked alone" in (tmp_path / "report.html").read_text()


def test_a_ranking_is_not_reused_on_other_data(tmp_path):
    changes = split_at(tmp_path / "data.npz", 50) | {"model.name": "convnet", "rounds": 1}
    quick_run(tmp_path / "start", changes)
    keywords = {"candidates": [tmp_path / "start"], "rounds": 1, "engine": "inline"}
    api.rank(None, QUICK | changes, out=tmp_path / "ranks", **keywords)
    split_at(tmp_path / "data.npz", 30)
    with pytest.raises(InputError, match="has changed"):
        api.rank(None, QUICK | changes, out=tmp_path / "ranks", **keywords)


def test_classes_may_be_listed_on_resuming_if_no_label_changes(tmp_path):
    run = interrupted(tmp_path / "run", changes := split_at(tmp_path / "data.npz", 50), 1)
    with pytest.raises(InputError, match="has changed"):
        quick_run(run, changes | {"data.classes": ["b", "a"]}, resume=True)
    assert quick_run(run, changes | {"data.classes": ["a", "b"]}, resume=True)["rounds"] == 3


def test_another_finish_leaves_no_personal_model_of_the_earlier_one(tmp_path):
    quick_run(tmp_path, {"method": "fedavg+prior"})
    (tmp_path / "summary.json").unlink()
    quick_run(tmp_path, {"method": "fedavg+lda"}, resume=True)
    with pytest.raises(InputError, match="holds no personal model"):
        api.load_model(tmp_path, client="client-0", factory="helpers:mlp")
