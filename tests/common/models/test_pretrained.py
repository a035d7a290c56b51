"""Pre-trained starts. Published weights are stood in for by files in the libraries' own caches."""

import tomllib

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import (
    QUICK,
    assert_close,
    assert_same,
    checkpoint,
    interrupted,
    mlp,
    only,
    quick_run,
    weights,
)
from safetensors.torch import save_file

from fedmeadow import api
from fedmeadow.common.config.file import parse_overrides, read_tables
from fedmeadow.strategies.experiment import make_experiment

TIMM = "test_resnet.r160_in1k"
UNTRAINED = {"rounds": 0, "method": "fedavg", "data.limit": 100, "data.image-size": 32}


def settings(*assignments):
    return make_experiment(read_tables(None, parse_overrides(assignments)))


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    quick_run(folder, {"model.name": "convnet", "partition.scheme": "iid", "rounds": 6})
    return folder


def assert_same_features(folder, module, mean, std):
    """Against the library's own model and preprocessing."""
    pixels = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0))
    normalised = (pixels / 255 - torch.tensor(mean)) / torch.tensor(std)
    with torch.no_grad():
        expected = module.eval()(normalised.permute(0, 3, 1, 2))
    torch.testing.assert_close(
        api.load_model(folder).extract(pixels), expected, atol=1e-4, rtol=1e-4
    )


def test_timm_weights_come_with_their_preprocessing(tmp_path, monkeypatch):
    published, repository = timm.create_model(TIMM), tmp_path / f"models--timm--{TIMM}"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    save_file(published.state_dict(), snapshot / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    quick_run(
        tmp_path / "run", UNTRAINED | {"model.name": f"timm:{TIMM}", "model.pretrained": True}
    )
    published.reset_classifier(0)
    config = published.pretrained_cfg
    assert_same_features(tmp_path / "run", published, config["mean"], config["std"])


def test_torchvision_weights_come_with_theirs(tmp_path, monkeypatch):
    published = torchvision.models.shufflenet_v2_x0_5()
    url = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.url
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(published.state_dict(), cache / url.rsplit("/", 1)[1])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    changes = {"model.name": "torchvision:shufflenet_v2_x0_5", "model.pretrained": True}
    quick_run(tmp_path / "run", UNTRAINED | changes)
    published.fc = torch.nn.Identity()
    assert_same_features(tmp_path / "run", published, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.mark.parametrize(("prefix", "kind"), [("", torch.float32), ("module.", torch.bfloat16)])
def test_a_state_dict_loads_as_people_save_it(tmp_path, prefix, kind):
    state = {name: t.to(kind) for name, t in mlp(1000, 1).state_dict().items()}
    save_file({prefix + name: t for name, t in state.items()}, file := tmp_path / "w.safetensors")
    quick_run(tmp_path / "run", {"model.pretrained": file, "rounds": 0})
    loaded = weights(tmp_path / "run")["backbone.1.weight"]
    np.testing.assert_array_equal(loaded, state["1.weight"].float())


def test_without_rounds_the_backbone_of_an_earlier_run_is_frozen_and_learnt_in_one_shot(
    tmp_path, earlier
):
    asked = {k: v for k, v in QUICK.items() if k not in ("model.name", "data.image-size")}
    asked |= {"model.pretrained": earlier, "rounds": 0, "method": "lda", "seed": 1}
    summary = api.run(None, asked, out=tmp_path, engine="inline")
    assert_same(
        only("backbone.", weights(tmp_path)),
        only("backbone.", weights(earlier))
        | {k: a for k, a in weights(tmp_path).items() if k.endswith("num_batches_tracked")},
    )
    assert summary["stages"]["trained"] < 0.3 < 0.9 < summary["accuracy"]
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (stored["model"]["name"], stored["data"]["image-size"]) == ("convnet", 8)


def test_the_head_starts_as_the_closed_form_and_statistics_stay_frozen(tmp_path, earlier):
    changes = {"model.name": "convnet", "model.pretrained": earlier, "method": "fedavg"}
    start = quick_run(tmp_path / "start", changes | {"rounds": 0})
    on_the_last = {"rounds": 0, "method": "lda", "model.features": "last"}
    closed = quick_run(tmp_path / "lda", changes | on_the_last)
    assert start["accuracy"] == closed["accuracy"]
    quick_run(tmp_path / "trained", changes)
    before, after = weights(tmp_path / "start"), weights(tmp_path / "trained")
    for name in before:
        if "running" in name or name.endswith("weight"):
            assert np.array_equal(before[name], after[name]) == ("running" in name), name


def test_a_class_that_nobody_holds_starts_unlikely_and_finite(tmp_path):
    classes = [*map(str, range(10)), "unseen"]
    quick_run(tmp_path, {"model.head": "lda", "data.classes": classes, "method": "fedavg"})
    assert weights(tmp_path)["head.bias"].argmin() == 10


def test_a_secure_finish_makes_the_start_and_the_diagnostics_secure_too(tmp_path, monkeypatch):
    plain = {"model.head": "lda", "method": "ccvr+diagnostics", "ccvr.transform": "none"}
    plain |= {"rounds": 1, "diagnostics.cka": "off"}
    quick_run(tmp_path / "plain", plain)
    monkeypatch.delattr("fedmeadow.strategies.rounds.queries.Queries.total")
    quick_run(tmp_path / "secure", plain | {"ccvr.secure": True})
    assert_close(*(checkpoint(tmp_path / name).model for name in ("plain", "secure")), atol=1e-3)


def test_a_run_resumes_without_its_start(tmp_path):
    save_file(mlp(10, 1).state_dict(), file := tmp_path / "start.safetensors")
    unbroken = quick_run(tmp_path / "unbroken", changes := {"model.pretrained": file})
    interrupted(tmp_path / "resumed", changes, 2)
    file.unlink()
    quick_run(tmp_path / "resumed", changes, resume=True)
    assert_same(weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"))
    assert any("set model.mean" in note for note in unbroken["notes"])


def test_defaults_go_gently_and_yield_to_what_is_set():
    gentle = settings("model.name=resnet18", "model.pretrained=true")
    assert (gentle.model.name, gentle.model.head) == ("torchvision:resnet18", "lda")
    assert gentle.train.lr < settings().train.lr / 5
    assert gentle.train.freeze_norm
    own = settings("model.name=resnet18", "model.pretrained=true", "train.lr=0.5", "method=fedavg")
    assert (own.train.lr, own.method) == (0.5, "fedavg")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.pretrained": True, "model.name": "convnet"}, "has no published weights"),
        ({"model.pretrained": True, "model.name": f"timm:{TIMM}"}, "could not be downloaded"),
        ({"model.pretrained": True, "model.name": "timm:resnet18.nope"}, "has no weights"),
        ({"model.pretrained": True, "model.name": "torchvision:resnet18.V9"}, "IMAGENET1K_V1"),
        ({"model.name": "torchvision:resnet81"}, "Did you mean 'resnet"),
        ({"model.pretrained": "nowhere"}, "nowhere does not exist"),
        ({"model.pretrained": "pickled.pth"}, "convert it first"),
        ({"model.pretrained": "other.safetensors"}, r"'1.weight' needs the shape \(24, 64\)"),
        ({"model.pretrained": "nan.safetensors"}, "holds NaN"),
        ({"model.pretrained": 3}, "true, false, a safetensors file"),
        ({"model.pretrained": "x", "model.name": ["cnn", "convnet"]}, "fit one architecture"),
        ({"model.mean": [0.5]}, "one number a channel"),
    ],
)
def test_a_bad_start_is_refused_before_the_run_exists(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    torch.save({}, "pickled.pth")
    save_file(mlp(10, 3).state_dict(), "other.safetensors")
    save_file({k: t * torch.nan for k, t in mlp(10, 1).state_dict().items()}, "nan.safetensors")
    with pytest.raises(api.InputError, match=message):
        quick_run(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_a_file_never_chooses_the_code_to_run(tmp_path):
    quick_run(tmp_path, {"rounds": 0})
    with pytest.raises(api.InputError, match="If you trust it"):
        settings(f"model.pretrained={tmp_path}")


@pytest.mark.parametrize("rounds", [0, 1])
def test_a_comparison_gives_each_method_the_start_that_it_has_alone(tmp_path, earlier, rounds):
    changes = {"model.name": "convnet", "model.pretrained": earlier, "rounds": rounds}
    changes |= {"data.limit": 300, "lda.min-count": 5}
    table = api.compare(
        None, QUICK | changes, methods=["lda", "fedavg"], out=tmp_path / "a", engine="inline"
    )
    alone = quick_run(tmp_path / "b", changes | {"method": "fedavg"})
    assert table[1]["accuracy_mean"] == alone["accuracy"]
    assert "head-min-count = 5" in (tmp_path / "b" / "config.toml").read_text()
