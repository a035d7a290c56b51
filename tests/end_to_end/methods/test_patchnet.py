"""`patchnet`, whose filters and head are fitted from sums. It has few filters here."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_same, weights, write_class_folders
from inline_sites import InlineSites

from fedmeadow import api
from fedmeadow.client.site.terms import Terms
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Train
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images import patchnet
from fedmeadow.common.modalities.images.spec import ImageSpec
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.training.plan import Plan
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.algorithms.patches import Patches
from fedmeadow.strategies.contract.views import Local
from fedmeadow.strategies.experiment import make_experiment

SMALL = {"model.name": "patchnet", "data.image-size": 8, "train.device": "cpu"}
DIGITS = SMALL | {"data.limit": 300, "partition.clients": 3}
NOISE = torch.randint(256, (30, 8, 8, 1), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture(scope="module", autouse=True)
def few_filters():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patchnet, "_FILTERS", (6, 8))
        yield


def run(out, changes=None, **keywords):
    return api.run(None, DIGITS | (changes or {}), out=out, engine="inline", **keywords)


@pytest.fixture(scope="module")
def trained(few_filters, tmp_path_factory):
    out = tmp_path_factory.mktemp("patchnet")
    return out, run(out, {"partition.alpha": 0.01})


def model_of(size, channels=1):
    inputs = ImageSpec(channels=channels, image_size=size)
    return build_model(ModelSpec(architecture="patchnet", inputs=inputs, classes=("a", "b")))


def test_it_learns_with_no_round_whoever_holds_the_examples(trained, tmp_path):
    out, summary = trained
    assert (summary["method"], summary["rounds"]) == ("lda", 0)
    assert summary["accuracy"] > 0.9
    run(tmp_path, {"partition.scheme": "iid", "partition.clients": 4, "privacy.secure": True})
    with torch.no_grad():
        skewed, even = (api.load_model(folder)(NOISE).softmax(1) for folder in (out, tmp_path))
    assert (skewed - even).abs().max() < 0.01


def test_its_first_layer_whitens_the_patches_and_scales_each_response(trained):
    from sklearn.datasets import load_digits

    model = api.load_model(trained[0])
    images = torch.tensor(load_digits().images[..., None] * 255 / 16)
    with torch.no_grad():
        pixels = model.preprocessing(images)
        whitened = model.backbone.first.whitened(pixels).permute(1, 0, 2, 3).flatten(1)
        responses = model.backbone.first(pixels).permute(1, 0, 2, 3).flatten(1)
    assert np.corrcoef(whitened) == pytest.approx(np.eye(9), abs=0.1)
    assert responses.std(1) == pytest.approx(np.ones(6), abs=0.1)


@pytest.mark.parametrize("size", [8, 25])
def test_a_patch_of_the_second_layer_is_what_that_layer_sees_of_the_whole_image(size):
    backbone = model_of(size, channels=3).backbone
    images = torch.randn(2, 3, size, size)
    with torch.no_grad():
        patches = backbone.patches(1, images, torch.zeros(2, 1, dtype=torch.int64))
        whole = backbone._sizes(backbone.first(images))
    torch.testing.assert_close(patches, whole[:, :, :3, :3])


def test_a_site_sends_no_sum_for_a_filter_that_few_patients_chose():
    def pulls(patients, fewest):
        examples = Examples(NOISE, torch.zeros(30).long(), groups=torch.arange(30) % patients)
        given = {"layer": np.array(0), "draws": np.array([12345])}
        local = Local(model_of(8), examples, Plan(Train(), 0), 2, given, fewest_groups=fewest)
        return np.abs(Patches().answer("clusters", local)["pulls"]).sum(1)

    everything, floored = pulls(30, 1), pulls(30, 5)
    assert 0 < np.count_nonzero(floored) < np.count_nonzero(everything)
    assert np.array_equal(floored[floored > 0], everything[floored > 0])
    assert not pulls(4, 5).any()


@pytest.mark.exhaustive
def test_no_secure_sum_opens_a_filter_that_few_patients_chose(tmp_path, monkeypatch):
    monkeypatch.setattr(patchnet, "_FILTERS", (6, 32))
    folders = {
        name: write_class_folders(tmp_path / name, {"a": count, "b": count})
        for name, count in (("east", 5), ("west", 6))
    }
    sites = InlineSites(tmp_path, folders, monkeypatch)
    sites.serve(SMALL)
    choosers, pulls = (
        [total[name] for total in sites.opened if name in total] for name in ("choosers", "pulls")
    )
    choosers = np.concatenate(choosers)
    is_opened = np.concatenate([total.any(1) for total in pulls])
    assert np.isin(choosers, [1, 2, 3, 4]).any()
    assert np.array_equal(is_opened, choosers >= 5)


def test_it_resumes_and_exports(trained, tmp_path):
    def stop(event):
        if event["event"] == "start":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", {"partition.alpha": 0.01}, report=stop)
    api.run(None, {}, out=tmp_path / "run", resume=True, engine="inline")
    assert_same(weights(tmp_path / "run"), weights(trained[0]))
    api.export(trained[0], tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    with torch.no_grad():
        expected = api.load_model(trained[0])(NOISE).numpy()
    exported = session.run(["logits"], {"images": NOISE.numpy()})[0]
    assert exported == pytest.approx(expected, rel=1e-3, abs=0.01)


def test_real_sites_fit_it_in_secure_sums_if_they_allow_it(tmp_path, monkeypatch):
    experiment = make_experiment(read_tables(None, DIGITS | {"partition.scheme": "iid"}))
    sites = write_sites(experiment, tmp_path / "split")
    folders = {name: tmp_path / "split" / "sites" / name for name in sites}
    real = InlineSites(tmp_path, folders, monkeypatch)
    assert real.serve(SMALL)["accuracy"] > 0.9
    assert any("pulls" in total for total in real.opened)
    assert not real.clear
    Terms(methods="lda,patches").check_experiment(experiment)
    with pytest.raises(InputError, match="does not allow the method 'patches'"):
        Terms(methods="lda").check_experiment(experiment)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"privacy.epsilon": 4.0}, "the sums that fit its filters have no noise"),
        ({"model.name": ["patchnet", "convnet"]}, "must stand alone"),
        ({"method": "patches"}, "is no method"),
    ],
)
def test_what_it_cannot_do_is_refused(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        run(tmp_path, changes)


def test_rounds_train_on_from_it(tmp_path):
    changes = {"rounds": 1, "model.tune": "all", "evaluate.calibrate": True, "data.validation": 0.2}
    assert run(tmp_path, changes)["accuracy"] > 0.85
