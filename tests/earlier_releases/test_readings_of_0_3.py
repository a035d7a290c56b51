"""A model or a run of 0.3 reads DICOM files and pools tokens as it did when it was trained.

The scans have padding and an inverse presentation. The encoder's files name a pooling, a prompt
and a length that 0.3 did not read. `answers.json` has what the completed model gave in 0.3.
"""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from helpers import assert_close, weights

from fedmeadow import api

STORED = Path(__file__).parents[1] / "released" / "0.3"
CASES = {"dicom": ("scans", "helpers:mlp"), "pooling": ("reviews.csv", None)}
ROUNDING = 1e-3  # another CPU rounds differently


@pytest.fixture
def cached_encoder(tmp_path, monkeypatch):
    """The Hub's cache, which knows nothing of the files that 0.3 never asked for."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--example--encoder"
    commit = "a" * 40
    shutil.copytree(STORED / "pooling" / "encoder", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)


def assert_answers_of_0_3(name, folder):
    data, factory = CASES[name]
    model = api.load_model(folder, factory=factory)
    rows = api.predict(model, STORED / name / data, probabilities=True)
    [(column, expected)] = json.loads((STORED / name / "answers.json").read_text()).items()
    assert [row[column] for row in rows] == pytest.approx(expected, abs=ROUNDING)


@pytest.mark.parametrize("name", CASES)
def test_a_model_gives_the_probabilities_that_it_gave(name):
    assert_answers_of_0_3(name, STORED / name / "completed")


@pytest.mark.usefixtures("cached_encoder")
@pytest.mark.parametrize("name", CASES)
def test_an_interrupted_run_resumes_to_the_model_that_it_would_have_had(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    api.run(out=folder / "interrupted", resume=True, engine="inline")
    assert_close(weights(folder / "interrupted"), weights(folder / "completed"), atol=ROUNDING)
    assert_answers_of_0_3(name, folder / "interrupted")
