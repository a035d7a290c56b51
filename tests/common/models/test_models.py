import json

import numpy as np
import pytest
import torch
from helpers import assert_same, quick_run, random_examples, tiny_model
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import nn

from fedmeadow import api
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.spec import SIZES
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.model_file import save_model
from fedmeadow.strategies.contract.sub_model import SubModel, window
from fedmeadow.strategies.experiment import make_settings


@pytest.mark.parametrize(
    ("architecture", "parameters", "width"),
    [
        ("cnn", 2432 + 51_264 + 819_712 + 5130, 512),
        ("convnet", 896 + 18_496 + 73_856 + 448 + 1290, 128),
        ("vgg11", 9_231_114, 512),
        ("resnet8", 4_903_242 - 3_673_088 - 2560, 256),  # ResNet-10 less its last stage
        ("resnet10", 4_903_242, 512),
        ("resnet18", 11_173_962, 512),
        ("resnet34", 21_282_122, 512),
        ("resnet50", 23_520_842, 2048),
        ("mobilenetv2", 2_236_682, 1280),
    ],
)
def test_cifar_models_have_their_known_sizes(architecture, parameters, width):
    model = tiny_model(architecture, size=32, classes=10, channels=3)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    features = model.extract(random_examples(2, size=32, channels=3).inputs)
    assert features.shape == (2, width)
    assert features.min() >= 0


@pytest.mark.parametrize("architecture", SIZES)
def test_each_takes_its_smallest_grey_image(architecture):
    size, _ = SIZES[architecture]
    assert tiny_model(architecture, size)(random_examples(2, size).inputs).shape == (2, 3)


def test_group_norm_has_no_statistics_and_stays_with_the_model(tmp_path):
    changes = {"model.name": "convnet", "model.norm": "group", "data.limit": 200, "rounds": 1}
    quick_run(tmp_path / "first", changes)
    quick_run(
        tmp_path / "next",
        {"model.pretrained": tmp_path / "first", "model.name": "convnet"} | changes,
    )
    model = api.load_model(tmp_path / "next")
    assert not [name for name in model.state_dict() if "running" in name]
    assert (type(model.backbone.norm1), model.backbone.norm1.num_groups) == (torch.nn.GroupNorm, 2)


@pytest.mark.parametrize(
    "model", [{"name": "cnn"}, {"name": "timm:resnet18"}, {"name": "convnet", "widths": [1.0, 0.5]}]
)
def test_group_norm_is_refused_where_it_would_not_apply(model):
    with pytest.raises(InputError, match=r'model\.norm = "group"'):
        make_settings({"model": model | {"norm": "group"}})


@pytest.mark.parametrize("architecture", ["vgg11", "resnet8", "resnet50"])
def test_a_slice_of_each_fits_its_narrow_model(architecture):
    whole = tiny_model(architecture, size=32)
    narrow = whole.spec.variant(width=0.25)
    arrays = SubModel(narrow, window(whole.spec, narrow, 0)).cut(whole.arrays())
    assert build_model(narrow).adopt(arrays)(random_examples(2, 32).inputs).shape == (2, 3)


def test_large_images_get_the_imagenet_stem():
    assert tiny_model("resnet10", size=64).backbone.conv1.stride == (1, 1)
    assert tiny_model("resnet10", size=65).backbone.conv1.stride == (2, 2)


def test_pixels_are_scaled_to_minus_one_and_one():
    images = torch.tensor([0, 255], dtype=torch.uint8).reshape(1, 1, 2, 1)
    assert tiny_model("convnet").preprocessing(images).flatten().tolist() == pytest.approx([-1, 1])


def test_building_leaves_the_callers_random_numbers_alone():
    before = torch.get_rng_state()
    model = tiny_model("convnet")
    assert_same(model.adopt(model.arrays()).arrays(), tiny_model("convnet").arrays())
    assert torch.equal(before, torch.get_rng_state())


def test_a_reloaded_model_still_applies_the_transform(tmp_path):
    model, images = tiny_model("convnet"), random_examples(4).inputs
    arrays = model.arrays() | {"power": np.array(0.5, dtype=np.float32)}
    save_model(tmp_path / "m", model.spec, arrays)
    loaded = api.load_model(tmp_path / "m")
    expected = (
        np.sqrt(model.extract(images).numpy()) @ arrays["head.weight"].T + arrays["head.bias"]
    )
    np.testing.assert_allclose(loaded(images).detach(), expected, atol=1e-6)
    assert loaded.spec == model.spec
    assert_same(loaded.arrays(), arrays)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere.at_all:net", "No module named 'nowhere'"),
        ("helpers:missing", "no attribute 'missing'"),
        ("helpers:ends_in_softmax", "output of its last nn.Linear"),
    ],
)
def test_a_factory_that_cannot_serve_is_named(name, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        tiny_model(name)


def test_a_model_file_cannot_choose_code_to_run(tmp_path):
    model = tiny_model()
    save_model(tmp_path / "m", model.spec, model.arrays())
    with pytest.raises(InputError, match="runs that code"):
        api.load_model(tmp_path / "m")
    assert_same(api.load_model(tmp_path / "m", factory="helpers:mlp").arrays(), model.arrays())


def test_damaged_foreign_and_newer_files_are_told_apart(tmp_path):
    model, path = tiny_model("convnet"), tmp_path / "m"
    save_model(path, model.spec, model.arrays())
    whole = path.read_bytes()
    with safe_open(path, "np") as file:
        newer = json.dumps(json.loads(file.metadata()["fedmeadow"]) | {"format": 99})
    for spoil, message in [
        (lambda: path.write_bytes(whole[:-1]), "is damaged"),
        (lambda: path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1])), "checksum"),
        (lambda: save_file(model.arrays(), path), "not a FedMeadow model"),
        (lambda: save_file(model.arrays(), path, {"fedmeadow": newer}), "has format 99"),
    ]:
        spoil()
        with pytest.raises(InputError, match=message):
            api.load_model(path)


def test_a_users_kind_of_head_becomes_the_plain_one_that_its_arrays_describe():
    class Doubled(nn.Linear):
        def forward(self, features):
            return 2 * super().forward(features)

    model = Classifier.on_features(Doubled(4, 3))
    assert type(model.adopt(model.arrays()).head) is nn.Linear
