"""`model.features`: a closed-form head that reads the backbone's earlier stages too."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    QUICK,
    assert_same,
    federation_info,
    interrupted,
    part,
    quick_run,
    random_examples,
    tiny_model,
    weights,
    write_class_folders,
)
from inline_sites import InlineSites
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F
from torchvision import models

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.model_file import save_model
from fedmeadow.common.models.spec import wants_stages
from fedmeadow.common.models.stages import MOST_FEATURES, find_stages, read_stages
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.components.heads.class_statistics import Pooled, class_statistics
from fedmeadow.strategies.components.heads.staged_head import chosen_stages, with_stages
from fedmeadow.strategies.experiment import make_experiment

SMALL = {"model.name": "convnet", "method": "fedavg+lda", "rounds": 1, "data.limit": 300}
IMAGES = random_examples(5).inputs


class Net(nn.Module):
    """As users write it: with functions between the layers, and one layer on two sizes."""

    def __init__(self, num_classes=10, in_channels=1):
        super().__init__()
        self.first = nn.Conv2d(in_channels, 6, 3, padding=1)
        self.shared = nn.Conv2d(6, 6, 3, padding=1)
        self.fc = nn.Linear(6, num_classes)

    def maps(self, images):
        large = F.relu(self.first(images))
        return large, F.max_pool2d(F.relu(self.shared(large)), 2)

    def forward(self, images):
        return self.fc(F.relu(self.shared(self.maps(images)[1])).mean((2, 3)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("stages")
    changes = {"method": "fedavg+lda+prior", "data.validation": 0.2, "evaluate.calibrate": True}
    return out, quick_run(out, SMALL | changes)


def quarters(maps):
    count, channels, side, _ = maps.shape
    return maps.reshape(count, channels, 2, side // 2, 2, side // 2).mean((3, 5)).flatten(1)


def test_a_resnets_stages_are_the_outputs_of_its_groups_of_blocks():
    net = models.resnet18().eval()
    net.fc = nn.Identity()
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        first = net.layer1(net.maxpool(net.relu(net.bn1(net.conv1(images)))))
        second = net.layer2(first)
        expected = [net(images), net.layer3(second).mean((2, 3)), quarters(second), quarters(first)]
        found = read_stages(net, find_stages(net, images), images)
    torch.testing.assert_close(found, torch.cat(expected, 1))


def test_a_layer_that_takes_two_sizes_gives_two_stages():
    net = Net()
    images = torch.randn(2, 1, 8, 8)
    large, small = net.maps(images)
    expected = torch.cat([net(images), quarters(small), quarters(large)], 1)
    torch.testing.assert_close(read_stages(net, find_stages(net, images), images), expected)


def test_the_stages_of_a_wide_network_are_bounded():
    layers = [nn.Conv2d(3, 700, 1), *(nn.Conv2d(700, 700, 1, stride=2) for _ in range(3))]
    stages = find_stages(nn.Sequential(*layers), torch.zeros(1, 3, 16, 16))
    assert [stage.side for stage in stages] == [4, 8]
    assert sum(stage.width for stage in stages) <= MOST_FEATURES


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"model.name": "cnn"}, True),
        ({"model.name": "timm:resnet18", "model.pretrained": True}, True),
        ({"model.name": "resnet18", "model.pretrained": True}, False),  # that is torchvision's
        ({"model.name": "helpers:mlp"}, False),
        ({"model.name": "patchnet"}, False),
        ({"model.name": "mlp", "data.kind": "table"}, False),
        ({"model.widths": [1, 0.5], "method": "heterofl+lda"}, False),
        ({"privacy.epsilon": 1, "data.image-size": 16, "data.classes": ["a", "b"]}, False),
        ({"model.features": "last"}, False),
        ({"format": 1}, False),
        ({"format": 2}, False),
    ],
)
def test_where_the_default_takes_the_stages(changes, wanted):
    experiment = make_experiment(read_tables(None, {"method": "lda"} | changes))
    assert wants_stages(experiment) == wanted
    if experiment.model.name != "patchnet":
        assert (experiment.options["lda"]["shrinkage"] == "auto") == wanted


def test_the_closed_form_does_not_depend_on_a_stages_scale():
    features = torch.randn(60, 7, generator=torch.Generator().manual_seed(0)).double()
    labels = torch.arange(60) % 3

    def logits(given):
        sums = map(torch.tensor, class_statistics(given, labels, 3, "pooled").values())
        head = part("lda", shrinkage=1).fit(Pooled(*sums, "pooled", (2, 2)), {"bias": None})
        return given.numpy() @ head["head.weight"].T + head["head.bias"]

    scales = torch.tensor([1, 1, 1, 1000, 1000, 0.01, 0.01])
    np.testing.assert_allclose(logits(features * scales), logits(features), atol=1e-5)


def test_a_head_gains_stages_without_changing_its_answers():
    model = tiny_model("convnet").eval()
    expected = model(IMAGES)
    federation = federation_info({"model.name": "convnet"}, model.spec)
    staged = with_stages(model.arrays(), chosen_stages(federation, None))
    assert model.adopt(staged).extract(IMAGES).shape == (5, 128 + 4 * 64 + 4 * 32)
    torch.testing.assert_close(model(IMAGES), expected)
    assert model.to("meta").extract(IMAGES.to("meta")).is_meta  # as on a GPU, nothing is read back


def test_the_stages_beat_the_last_features_of_the_same_backbone(trained, tmp_path):
    last = quick_run(tmp_path, SMALL | {"model.features": "last", "data.validation": 0.2})
    assert "stages" not in weights(tmp_path)
    assert trained[1]["accuracy"] > last["accuracy"] + 0.02


@pytest.mark.exhaustive
def test_a_personal_model_and_an_onnx_file_keep_the_stages(trained, tmp_path):
    model = api.load_model(trained[0], client="client-0")
    assert model.head.in_features == 512
    api.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits, _ = session.run(None, {"images": IMAGES.numpy()})
    np.testing.assert_allclose(logits, model(IMAGES).detach(), atol=1e-3, rtol=1e-4)


def test_a_late_site_adapts_the_whole_head(trained, tmp_path):
    source = write_class_folders(tmp_path / "site", {"0": 12, "1": 12})
    api.adapt(trained[0], source, to=tmp_path / "own.safetensors")
    before, after = weights(trained[0]), load_file(tmp_path / "own.safetensors")
    assert (after["head.weight"].numpy() != before["head.weight"])[:, 128:].any()
    assert len(api.predict(tmp_path / "own.safetensors", source)) == 24


def test_a_damaged_list_of_stages_is_named(trained, tmp_path):
    model = api.load_model(trained[0])
    arrays = model.arrays()
    save_model(tmp_path / "cut", model.spec, arrays | {"stages": arrays["stages"][:-1]})
    with pytest.raises(InputError, match="its list of stages is not valid"):
        api.load_model(tmp_path / "cut")


def test_rounds_train_on_from_a_head_on_the_last_features_and_resume(tmp_path):
    changes = SMALL | {"model.head": "lda", "rounds": 2, "method": "fedavg+lda+fedbabu"}
    quick_run(tmp_path / "whole", changes)
    quick_run(interrupted(tmp_path / "cut", changes, 1), changes, resume=True)
    assert_same(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert api.load_model(tmp_path / "cut").head.in_features == 512
    assert api.load_model(tmp_path / "cut", client="client-0").head.in_features == 128


def test_real_sites_send_the_stages_in_a_secure_sum(tmp_path, monkeypatch):
    dealt = QUICK | SMALL | {"partition.scheme": "iid", "partition.clients": 3}
    sites = write_sites(make_experiment(read_tables(None, dealt)), tmp_path / "split")
    folders = {name: tmp_path / "split" / "sites" / name for name in sites}
    real = InlineSites(tmp_path, folders, monkeypatch)
    real.serve({"model.name": "convnet", "method": "lda", "rounds": 0, "data.image-size": 8})
    assert [total["sums"].shape for total in real.opened if "sums" in total] == [(10, 512)]
    assert not real.clear


def test_ridge_on_the_stages_is_scikit_learns_at_some_penalty(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(120, 8, 8, 1), dtype=np.uint8)
    targets = images[:, :4].mean((1, 2, 3))
    data = {"data.source": ((images, targets), (images[:9] // 2, targets[:9] / 2))}
    changes = {"data.task": "regression", "method": "ridge", "rounds": 0, "partition.scheme": "iid"}
    quick_run(tmp_path, SMALL | data | changes)
    model = api.load_model(tmp_path)
    features = model.extract(torch.from_numpy(images)).double().numpy()
    stages = np.split(features, [128, 384], axis=1)
    even = np.hstack([stage / np.sqrt(stage.var(0).mean()) for stage in stages])
    fits = [Ridge(120 * penalty).fit(even, targets) for penalty in np.logspace(-3, 3, 25)]
    predicted = model(torch.from_numpy(images)).detach().numpy().ravel()
    assert min(np.abs(fit.predict(even) - predicted).max() for fit in fits) < 0.02


def test_an_own_class_gets_its_weights_back_unless_it_asked_for_stages(tmp_path):
    own = SMALL | {"model.name": "test_stages:Net", "model.pretrained": False, "rounds": 0}
    quick_run(tmp_path / "default", own)
    net = Net()
    model = api.load_into(net, tmp_path / "default")
    pixels = IMAGES.permute(0, 3, 1, 2) / 127.5 - 1
    torch.testing.assert_close(net(pixels), model(IMAGES), atol=1e-2, rtol=1e-4)

    quick_run(tmp_path / "asked", own | {"model.features": "stages"})
    staged = api.load_model(tmp_path / "asked", factory="test_stages:Net")
    with pytest.raises(InputError, match="reads the backbone's earlier stages"):
        api.load_into(net, tmp_path / "asked")
    with pytest.raises(InputError, match="reads the backbone's earlier stages"):
        api.export(staged, tmp_path / "net.safetensors")


def test_stages_that_do_not_exist_are_refused_before_any_round(tmp_path):
    events = []
    with pytest.raises(InputError, match="finds no earlier stage in 'helpers:mlp'"):
        quick_run(tmp_path, {"method": "lda", "model.features": "stages"}, report=events.append)
    assert not any(event["event"] == "round" for event in events)


def test_ccvr_and_the_head_that_it_starts_from_keep_the_last_features(tmp_path):
    changes = {"method": "lda+ccvr", "rounds": 0, "model.features": "stages"}
    summary = quick_run(tmp_path, SMALL | changes)
    assert weights(tmp_path)["head.weight"].shape == (10, 128)
    assert any("has no effect unless lda or ridge" in note for note in summary["notes"])
