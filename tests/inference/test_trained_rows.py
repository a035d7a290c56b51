"""`evaluate` and `adapt` know how a run read its labels, and which rows it trained on."""

import json
import shutil

import numpy as np
import pytest
from row_files import run, write_csv

from fedmeadow import api
from fedmeadow.common.errors import InputError

QUICK = {"method": "lda", "rounds": 0, "model.name": "linear", "partition.scheme": "iid"}


def cohort(count, seed):
    rng = np.random.default_rng(seed)
    return [
        {name: f"{rng.normal():.3f}" for name in "abcd"} | {"outcome": rng.choice(["dead", "home"])}
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    keys = {"data.label-column": "outcome", "data.rename": {"dead": "poor"}, "partition.clients": 2}
    run(write_csv(folder / "rows.csv", cohort(100, 0)), folder / "run", QUICK | keys)
    return folder / "run"


def test_rows_that_were_trained_on_are_not_scored(trained, tmp_path):
    # The same patients come back in another order and spelling, and with numbers of their own.
    again = [row | {"a": f"{float(row['a']):.5f}"} for row in reversed(cohort(100, 0))]
    rows = [{"id": f"p{number}"} | row for number, row in enumerate(again + cohort(30, 1))]
    file = write_csv(tmp_path / "new.csv", rows)
    result = api.evaluate(trained, file)
    held_out = json.loads((trained / "summary.json").read_text())["tested"]
    assert result["tested"] == held_out + 30
    assert f"trained on {100 - held_out} of these 130" in result["caveats"][0]
    everything = api.evaluate(trained, file, {"data.strict": False})
    assert everything["tested"] == 130
    assert "too high" in everything["caveats"][0]


def test_new_rows_are_read_with_the_keys_of_the_run_where_those_fit(trained, tmp_path):
    rows = cohort(40, 2)
    result = api.evaluate(trained, write_csv(tmp_path / "same.csv", rows))
    assert [entry["name"] for entry in result["classes"]] == ["home", "poor"]
    assert not any("trained on" in caveat for caveat in result["caveats"])
    usual = [{"label" if key == "outcome" else key: cell for key, cell in r.items()} for r in rows]
    other = api.evaluate(trained, write_csv(tmp_path / "usual.csv", usual))
    assert other["accuracy"] == result["accuracy"]
    adapted = api.adapt(trained, tmp_path / "same.csv", to=tmp_path / "own.safetensors")
    assert adapted["samples"] == 40


def test_rows_of_a_few_categories_are_not_taken_for_the_trained_ones(tmp_path):
    def rows(seed):
        rng = np.random.default_rng(seed)
        return [
            {"sex": rng.choice(["f", "m"]), "ward": rng.choice(list("abc")), "label": n % 2}
            | {"seen": f"2024-{rng.integers(1, 13):02}-{rng.integers(1, 29):02}"}
            for n in range(120)
        ]

    run(write_csv(tmp_path / "old.csv", rows(0)), tmp_path / "run", QUICK)
    result = api.evaluate(tmp_path / "run", write_csv(tmp_path / "new.csv", rows(1)))
    assert result["tested"] == 120


def test_a_damaged_record_is_named(trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "run")
    [record] = copy.rglob("trained-on.safetensors")
    record.write_bytes(record.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"trained-on\.safetensors"):
        api.evaluate(copy, write_csv(tmp_path / "new.csv", cohort(40, 2)))
