"""Predicting with a released model, and exporting it."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import quick_run, write_class_folders
from PIL import Image
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.cli.main import app
from fedmeadow.common.errors import InputError


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("using")
    write_class_folders(root / "data", {"=dark": 30, "-1": 30, 'light, "very"': 30})
    changes = {"method": "heterofl+lda+prior", "model.name": "convnet", "model.widths": [1, 0.5]}
    quick_run(root / "run", changes | {"data.source": root / "data", "partition.scheme": "iid"})
    return root / "run"


@pytest.mark.parametrize("choice", [(), ("--width", 0.5), ("--client", "client-1")])
def test_predict_prints_csv_in_which_names_stay_text(run, tmp_path, choice):
    for name, shade in (("a.JPG", 0), ("b é.png", 60), ("c.bmp", 120)):
        pixels = np.random.default_rng(1).integers(shade, shade + 20, (8, 8), np.uint8)
        Image.fromarray(pixels).convert("RGB").save(tmp_path / name, quality=100)
    (tmp_path / "notes.txt").touch()
    result = invoke("predict", run, tmp_path, *choice)
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["label"] for row in rows] == ["'=dark", "-1", 'light, "very"']
    assert rows[1]["path"] == str(tmp_path / "b é.png")
    assert all(1 / 3 < float(row["confidence"]) <= 1 for row in rows)
    assert "notes.txt" in result.stderr
    assert api.predict(run, tmp_path / "a.JPG")[0]["label"] == "=dark"


def test_a_corrupt_image_is_named_and_costs_no_other_row(run, tmp_path):
    (tmp_path / "a.png").write_bytes(b"no image")
    Image.new("L", (8, 8)).save(tmp_path / "b.png")
    result = invoke("predict", run, tmp_path)
    assert (result.exit_code, len(result.stdout.splitlines())) == (2, 2)
    assert "a.png is not a readable image" in result.stderr


@pytest.mark.parametrize(
    ("choice", "message"), [({"width": 0.3}, "It has: 0.5, 1"), ({"client": "client1"}, "client-1")]
)
def test_a_model_that_the_run_lacks_is_named(run, choice, message):
    with pytest.raises(InputError, match=message):
        api.load_model(run, **choice)


@pytest.mark.parametrize(
    ("changes", "choice"),
    [
        ({"method": "fedavg+ccvr"}, {}),
        ({"method": "fedloge"}, {}),
        ({"method": "fedloge", "partition.alpha": 0.05}, {"client": "client-0"}),
        ({"method": "heterofl", "model.widths": [1, 0.5]}, {"width": 0.5}),
    ],
)
@pytest.mark.sampled
def test_onnx_runtime_computes_what_the_product_does(tmp_path, changes, choice):
    quick_run(tmp_path / "run", changes | {"model.name": "convnet", "rounds": 1})
    flags = [word for key, value in choice.items() for word in (f"--{key}", value)]
    export = ("export", tmp_path / "run", "--to", tmp_path / "m.onnx", *flags)
    assert [invoke(*export).exit_code for _ in range(2)] == [0, 2]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    model = api.load_model(tmp_path / "run", **choice)
    for count in (1, 5):
        images = np.random.default_rng(0).integers(256, size=(count, 8, 8, 1), dtype=np.uint8)
        logits, probabilities = session.run(None, {"images": images})
        expected = model(torch.from_numpy(images)).detach()
        np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=1e-4)
        np.testing.assert_allclose(probabilities, model.probabilities(expected), atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")


@pytest.mark.parametrize("name", ["timm:test_resnet", "timm:test_vit"])
def test_a_timm_model_trains_and_loads_by_name(tmp_path, name):
    changes = {"model.name": name, "data.image-size": 32, "data.limit": 200, "method": "lda"}
    assert quick_run(tmp_path, changes | {"rounds": 1})["accuracy"] > 0.3
    assert api.load_model(tmp_path).spec.architecture == name


def test_a_mistyped_timm_model_gets_the_nearest(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        quick_run(tmp_path, {"model.name": "timm:resnet18x"})


def test_a_run_without_a_global_model_predicts_only_by_client(tmp_path):
    quick_run(tmp_path / "run", {"method": "local", "rounds": 1})
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    words = ("predict", tmp_path / "run", tmp_path / "a.png", "--factory", "helpers:mlp")
    assert "--client" in invoke(*words).stderr
    assert invoke(*words, "--client", "client-0").exit_code == 0
