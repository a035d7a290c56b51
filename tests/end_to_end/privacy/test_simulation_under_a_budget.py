"""A simulation under a budget, on data that is not public."""

import json
import tomllib

import numpy as np
import pytest
from helpers import QUICK, interrupted, quick_run
from row_files import write_csv

from fedmeadow import api
from fedmeadow.client import worker
from fedmeadow.common.cache_folder import CACHE_VARIABLE
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.errors import InputError

HEAD = {"privacy.epsilon": 4.0, "rounds": 0, "method": "lda"}
CLASSES = {"data.classes": ["0", "1", "2"]}
LABELS = np.arange(120) % 2
IMAGES = np.random.default_rng(0).integers(256, size=(120, 8, 8), dtype=np.uint8)


def source(folder, labels=LABELS, images=IMAGES, **more):
    np.savez(folder / "own.npz", x=images, y=labels, **more)
    return {"data.source": str(folder / "own.npz")}


@pytest.fixture
def placed(monkeypatch):
    """Return a function that runs an experiment, and tells who trained on each row."""
    build = worker.Worker
    built = []

    def recording(*arguments):
        built.append(build(*arguments))
        return built[-1]

    def run(out, changes, **keywords):
        quick_run(out, changes, **keywords)
        owners = np.full(len(LABELS), "", object)
        for name, holding in built[-1].federation.clients.items():
            owners[holding.train] = name
        return owners

    monkeypatch.setattr(worker, "Worker", recording)
    return run


def test_the_refusal_prints_keys_that_can_be_pasted(tmp_path):
    changes = HEAD | source(tmp_path) | {"data.image-size": 0, "model.name": "convnet"}
    with pytest.raises(InputError, match=r"set data\.classes and data\.image-size") as refusal:
        quick_run(tmp_path / "run", changes)
    pasted = flatten(tomllib.loads(str(refusal.value).partition("\n")[2]))
    quick_run(tmp_path / "run", changes | pasted)
    spec = api.load_model(tmp_path / "run").spec
    assert (spec.classes, spec.image_size, spec.channels) == (("0", "1"), 32, 1)


def test_one_example_changes_nothing_in_the_model_s_description(tmp_path):
    colour = np.repeat(IMAGES[..., None], 3, axis=3)
    colour[0, :, :, 0] = 0
    specs = []
    for name, images in {"grey": IMAGES, "colour": colour}.items():
        quick_run(tmp_path / name, HEAD | CLASSES | source(tmp_path, images=images))
        specs.append(api.load_model(tmp_path / name, factory=QUICK["model.name"]).spec)
    assert specs[0] == specs[1]


@pytest.mark.parametrize(
    ("scheme", "validation"), [("iid", 0.2), ("dirichlet", 0.0), ("column", 0.2)]
)
def test_labels_move_no_other_example(tmp_path, placed, scheme, validation):
    changes = HEAD | CLASSES | {"partition.scheme": scheme, "data.validation": validation}
    sites = np.array(["north", "south", "west"])[np.arange(120) % 3]
    before = placed(tmp_path / "before", changes | source(tmp_path, site=sites))
    labels = np.where(np.arange(120) < 40, 1, LABELS)
    after = placed(tmp_path / "after", changes | source(tmp_path, labels, site=sites))
    assert list(before[40:]) == list(after[40:])
    assert (before != "").sum() == pytest.approx(96 * (1 - validation), abs=27)


def test_the_seed_does_not_give_the_split_away_and_a_resumed_run_keeps_it(
    tmp_path, placed, monkeypatch
):
    changes = CLASSES | source(tmp_path) | {"privacy.epsilon": 4.0, "rounds": 2}
    interrupted(tmp_path / "cut", changes, 1)
    first = placed(tmp_path / "first", changes)
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "another user's cache"))
    assert list(placed(tmp_path / "other", changes) == "") != list(first == "")
    key = tmp_path / "cut" / "split-key.safetensors"
    key.rename(tmp_path / "aside")
    with pytest.raises(InputError, match=r"split key .* does not exist"):
        quick_run(tmp_path / "cut", changes, resume=True)
    (tmp_path / "aside").rename(key)
    assert list(placed(tmp_path / "cut", changes, resume=True)) == list(first)


def test_a_patient_is_dealt_to_one_client_and_is_the_unit(tmp_path, placed):
    owners = placed(tmp_path / "run", HEAD | CLASSES | source(tmp_path, group=np.arange(120) // 3))
    assert all(len(set(patient)) == 1 for patient in owners.reshape(40, 3))
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert not any("less protected" in caveat for caveat in summary["caveats"])
    assert any("epsilon is for each group" in note for note in summary["notes"])


@pytest.mark.parametrize("split", [False, True])
def test_a_column_that_may_hold_the_patients_must_be_settled(tmp_path, split):
    rows = [
        {"subject_code": f"S{number // 4:03}", "age": 20 + number / 3, "label": number // 4 % 2}
        | ({"split": "train" if number < 100 else "test"} if split else {})
        for number in range(120)
    ]
    table = write_csv(tmp_path / "rows.csv", rows)
    changes = HEAD | CLASSES | {"data.columns": [{"name": "age", "range": [0, 100]}]}
    changes |= {"data.source": str(table), "data.strict": False}
    with pytest.raises(InputError, match="not a patient's"):
        api.run(None, changes, out=tmp_path / "run", engine="inline")
    changes["data.group-column"] = "subject_code"
    assert api.run(None, changes, out=tmp_path / "run", engine="inline")["status"] == "completed"


def test_patients_at_several_sites_are_named_as_less_protected(tmp_path):
    columns = {"group": np.arange(120) // 3, "site": np.array(["north", "south"])[LABELS]}
    changes = HEAD | CLASSES | source(tmp_path, **columns) | {"partition.scheme": "column"}
    assert "trained on at several sites" in quick_run(tmp_path / "run", changes)["caveats"][0]


@pytest.mark.parametrize("unit", ["example", "client"])
def test_a_client_without_examples_takes_part_like_any_other(tmp_path, unit):
    changes = {"method": "fedavg+lda", "rounds": 1, "privacy.unit": unit, "partition.alpha": 1e-6}
    summary = quick_run(tmp_path / "run", HEAD | CLASSES | source(tmp_path) | changes)
    assert len(list(tmp_path.glob("run/clients/*/privacy-ledger.json"))) == 4
    assert any("send noise alone" in note for note in summary["notes"])
    assert summary["undelivered"] == {}


@pytest.mark.parametrize(
    "quota",
    [
        {"data.limit": 50},
        {"partition.imbalance": 10.0},
        {"partition.min-samples": 5},
        {"partition.scheme": "shards"},
    ],
)
def test_what_fills_quotas_is_refused(tmp_path, quota):
    with pytest.raises(InputError, match="one example would decide where others go"):
        quick_run(tmp_path / "run", HEAD | CLASSES | source(tmp_path) | quota)


def test_a_refused_run_leaves_its_folder_free(tmp_path):
    changes = CLASSES | source(tmp_path) | {"privacy.epsilon": 4.0, "rounds": 1}
    with pytest.raises(InputError, match="less than one of the 4 clients"):
        quick_run(tmp_path / "run", changes | {"train.fraction": 0.2})
    assert quick_run(tmp_path / "run", changes)["status"] == "completed"
