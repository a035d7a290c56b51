"""A backbone from an earlier run sees its images as it has learnt them."""

import pytest
from helpers import tiny_model

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.data.images.rendering import Rendering
from fedmeadow.common.models.model_file import save_model
from fedmeadow.strategies.experiment import make_experiment


@pytest.mark.parametrize(
    ("changes", "resize", "window"),
    [
        ({}, "pad", [-160, 240]),
        ({"model.name": "resnet8"}, "pad", [-160, 240]),
        ({"data.resize": "stretch"}, "stretch", [-160, 240]),
        ({"data.window": "image"}, "pad", "image"),
        ({"format": 2}, "stretch", "auto"),
    ],
)
def test_a_start_brings_its_resizing_and_its_window(changes, resize, window, tmp_path):
    model = tiny_model("resnet8")
    rendering = Rendering(resize="pad", window=(-160, 240))
    spec = model.spec.with_inputs(model.spec.inputs.model_copy(update={"rendering": rendering}))
    save_model(tmp_path / "model.safetensors", spec, model.arrays())
    data = make_experiment(read_tables(None, {"model.pretrained": tmp_path} | changes)).data
    assert data.resize == resize
    assert data.window == window
