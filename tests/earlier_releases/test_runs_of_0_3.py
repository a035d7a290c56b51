"""What 0.3 stored opens, gives the same answers, and resumes.

`released/0.3/answers.json` has the labels and logits that its models gave in that release. Where
a run was interrupted, `completed` beside it is the same run without the interruption.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close, checkpoint, metrics, only, weights
from PIL import Image
from threaded_sites import NAMES

from fedmeadow import api
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.server.store.run_folder import RunFolder

STORED = Path(__file__).parents[1] / "released" / "0.3"
ANSWERS = json.loads((STORED / "answers.json").read_text())
ROUNDING = 1e-3  # another CPU rounds differently


@pytest.fixture
def stored(tmp_path):
    """A copy of the whole folder, since a run names its data by a relative path."""
    return shutil.copytree(STORED, tmp_path / "0.3")


def load(path):
    factory = "helpers:mlp" if "images" in path.parts else None
    return api.load_model(path, factory=factory)


def inputs_for(model, source):
    if model.spec.kind == "images":
        images = [np.asarray(Image.open(file)) for file in sorted(source.iterdir())]
        return torch.from_numpy(np.stack(images)[..., None])
    return torch.from_numpy(
        model.spec.modality.read_unlabelled(
            str(source), model.spec.inputs, Data(), Notices()
        ).inputs
    )


def resume_on_sites(sites, folder):
    shutil.copytree(folder, sites.root, dirs_exist_ok=True)
    sites.data = {name: STORED / "data" / "sites" / f"{name}.csv" for name in NAMES}
    sites.join(*NAMES)
    return api.serve(out=sites.out, resume=True, federation=sites.federation, address=sites.address)


def rounds_spent(client_folder):
    [account] = json.loads((client_folder / "privacy-ledger.json").read_text())["runs"].values()
    return account["spent"]["round"]["times"]


@pytest.mark.parametrize("name", ANSWERS)
def test_a_model_gives_the_answers_and_the_logits_that_it_gave(name):
    expected = ANSWERS[name]
    model = load(STORED / name)
    source = STORED / "data" / expected["data"]
    assert [row["label"] for row in api.predict(model, source)] == expected["labels"]
    with torch.no_grad():
        logits = model(inputs_for(model, source))
    np.testing.assert_allclose(logits, expected["logits"], atol=ROUNDING)


@pytest.mark.parametrize("name", ["table", "calibrated", "secure", "images", "text"])
def test_a_completed_run_is_left_as_it_is_and_reports(name, stored, tmp_path):
    folder = stored / name / "completed"
    summary = json.loads((folder / "summary.json").read_text())
    assert api.run(out=folder, resume=True, engine="inline") == summary
    assert api.status(folder)["rounds"] == summary["rounds"]
    page = RunFolder(folder).rewrite_report().read_text()
    assert summary["method"] in page
    assert "was changed after this run" not in page
    assert api.publish(folder, tmp_path / "published")


def test_a_threshold_stays_with_the_class_that_it_was_set_for():
    folder = STORED / "calibrated" / "completed"
    scores = api.evaluate(folder, STORED / "data" / "new-patients.csv")
    assert scores["positive"] == "0"


@pytest.mark.parametrize("name", ["table", "secure"])
def test_an_interrupted_run_resumes_to_the_training_that_it_would_have_had(name, stored):
    folder = stored / name / "interrupted"
    unbroken = stored / name / "completed"
    before = metrics(folder)
    summary = api.run(out=folder, resume=True, engine="inline")
    assert summary["rounds"] == checkpoint(unbroken).round
    assert metrics(folder)[: len(before)] == before
    assert_close(checkpoint(folder).model, checkpoint(unbroken).model, atol=ROUNDING)
    assert load(folder).spec.inputs.columns == load(unbroken).spec.inputs.columns


def test_a_completed_run_can_be_extended(stored):
    folder = stored / "table" / "completed"
    columns = load(folder).spec.inputs.columns
    summary = api.run(None, {"rounds": 21}, out=folder, resume=True, engine="inline")
    assert summary["rounds"] == 21
    assert load(folder).spec.inputs.columns == columns


def test_a_run_under_a_budget_resumes_within_it(stored):
    folder = stored / "budget" / "interrupted"
    summary = api.run(out=folder, resume=True, engine="inline")
    assert summary["rounds"] == 3
    assert summary["privacy"]["epsilon"] == 4.0
    assert summary["privacy"]["unit"] == "example"
    assert [rounds_spent(folder / "clients" / name) for name in NAMES] == [3, 3, 3]


def test_a_run_on_real_sites_resumes_to_the_backbone_that_it_would_have_had(sites):
    summary = resume_on_sites(sites, STORED / "sites")
    unbroken = STORED / "sites" / "released-at-client-0"
    assert summary["rounds"] == 20
    assert summary["undelivered"] == {}
    backbone = only("backbone.", weights(sites.out))
    assert backbone
    assert_close(backbone, only("backbone.", weights(unbroken)), atol=ROUNDING)
    [at_site] = sites.root.glob("state/client-0/run-*")
    assert load(at_site).spec.inputs.columns == load(unbroken).spec.inputs.columns


def test_a_private_run_on_real_sites_resumes_with_their_keys_and_ledgers(sites):
    summary = resume_on_sites(sites, STORED / "private-sites")
    assert summary["rounds"] == 3
    assert summary["privacy"]["epsilon"] == 4.0
    assert [rounds_spent(sites.root / "state" / name) for name in NAMES] == [3, 3, 3]


def test_a_sites_released_folder_predicts():
    expected = ANSWERS["sites/released-at-client-0/model.safetensors"]
    folder = STORED / "sites" / "released-at-client-0"
    rows = api.predict(folder, STORED / "data" / expected["data"])
    assert [row["label"] for row in rows] == expected["labels"]


def test_an_override_is_never_taken_for_a_value_that_nobody_chose():
    file = STORED / "table" / "completed" / "config.toml"
    with pytest.raises(InputError, match="set format = 3"):
        read_tables(file, {"personal.mask": True})
    assert read_tables(file, {"personal.mask": True, "format": 3})["personal"]["mask"] is True
