"""A comparison chooses among settings on validation data, and never on test data."""

import json
import tomllib

import numpy as np
import pytest
from helpers import QUICK

from fedmeadow import api
from fedmeadow.analysis.ranking import Contender, judge
from fedmeadow.server.store.run_folder import RunFolder

SMALL = QUICK | {"rounds": 1, "data.limit": 300, "partition.clients": 2}
RATES = {"train.lr": [0.0001, 0.2]}


def compare(out, vary, changes=None):
    settings = SMALL | (changes or {})
    table = api.compare(None, settings, methods=["fedavg"], vary=vary, out=out, engine="inline")
    return table, json.loads((out / "comparison.json").read_text())


def shares_held_out(out):
    configs = out.glob("*/seed-*/config.toml")
    return {tomllib.loads(file.read_text())["data"]["validation"] for file in configs}


def test_a_varied_rate_is_chosen_on_validation_data_and_then_tested(tmp_path):
    table, verdict = compare(tmp_path, RATES)
    assert verdict["split"] == "validation"
    assert shares_held_out(tmp_path) == {0.15}
    best = max(table, key=lambda row: row["validation_mean"])
    [choice] = verdict["chosen"]
    assert choice["varied"] == {"train.lr": best["train.lr"]}
    assert choice["test"] == pytest.approx(best[f"{verdict['score']}_mean"])
    assert f"is {100 * choice['test']:.1f}" in verdict["conclusion"][-1]
    # A later command that varies nothing adds a row that trains on the same examples.
    compare(tmp_path, {})
    assert shares_held_out(tmp_path) == {0.15}


def test_test_scores_have_no_say_in_the_choice(tmp_path):
    _, verdict = compare(tmp_path, RATES)
    rows = []
    for rate in RATES["train.lr"]:
        folder = RunFolder(tmp_path / f"fedavg,train.lr={rate}" / "seed-0")
        summary = folder.completed_summary()
        tested = 0.0 if {"train.lr": rate} == verdict["chosen"][0]["varied"] else 1.0
        summary.update({"accuracy": tested, "balanced_accuracy": tested})
        for entry in summary.classes:
            entry.update({"accuracy": tested, "sensitivity": tested})
        label = f"fedavg train.lr={rate}"
        rows.append(Contender(label, "fedavg", {"train.lr": rate}, [summary]))
    reversed_tests = judge(rows, verdict["task"], verdict["score"])
    assert reversed_tests["conclusion"][:-1] == verdict["conclusion"][:-1]
    assert reversed_tests["chosen"] == [verdict["chosen"][0] | {"test": 0.0}]


def test_without_validation_data_no_setting_is_chosen(tmp_path):
    _, verdict = compare(tmp_path, RATES, {"data.validation": 0.0})
    assert verdict["chosen"] == []
    assert "ranking" not in verdict["settings"][0]
    assert "would choose train.lr on test data" in verdict["conclusion"][0]


def test_a_key_of_the_problem_holds_nothing_out(tmp_path):
    compare(tmp_path, {"partition.alpha": [0.5, 5.0]})
    assert shares_held_out(tmp_path) == {0.0}


def test_a_sources_own_validation_split_is_used(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {}
    for split in ("train", "val", "test"):
        arrays[f"{split}_images"] = rng.integers(256, size=(40, 8, 8), dtype=np.uint8)
        arrays[f"{split}_labels"] = np.arange(40) % 2
    np.savez(tmp_path / "data.npz", **arrays)
    _, verdict = compare(tmp_path / "out", RATES, {"data.source": tmp_path / "data.npz"})
    assert verdict["split"] == "validation"
    assert shares_held_out(tmp_path / "out") == {0.0}
