"""Vision models of Hugging Face, and LoRA. The models are tiny, and random."""

import json
import shutil

import numpy as np
import pytest
import torch
from data_files import write_source
from helpers import assert_same, metrics, stop_after, weights
from inline_sites import InlineSites
from PIL import Image

from fedmeadow import api
from fedmeadow.common.data.images.decoding import decode_picture
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.spec import ImageReport
from fedmeadow.common.modalities.published.hub import safe_config
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.pretrained import initial_model, with_preprocessing
from fedmeadow.common.models.spec import choose_spec
from fedmeadow.common.notices import Notices
from fedmeadow.strategies.experiment import make_experiment

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
TINY |= {"image_size": 32, "intermediate_size": 32}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
# For each family: its class, its configuration, and its processor's file as it is published.
FAMILIES = {
    "dinov2": (
        "Dinov2Model",
        TINY,
        {"image_processor_type": "BitImageProcessor", "resample": 3} | CROPPED | IMAGENET,
    ),
    "vit": ("ViTForImageClassification", TINY, {"size": 32}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "crop_pct": 0.8},
    ),
    "clip": (
        "CLIPModel",
        {"vision_config": TINY, "text_config": {"hidden_size": 16, "num_hidden_layers": 1}},
        {"feature_extractor_type": "CLIPFeatureExtractor"} | CROPPED,
    ),
}
LABELS = np.arange(30) % 3


def save(folder, family):
    import transformers

    kind, settings, processor = FAMILIES[family]
    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.AutoConfig.for_model(family, **settings))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()


def started(model, data=None):
    """Return the experiment with this table [model], and its model of round 0."""
    experiment = with_preprocessing(make_experiment({"model": model, "data": data or {}}))
    forms = {"all": ImageReport(native_size=64, channels=1)}
    spec = choose_spec(experiment, "abc", "images", forms)
    spec = spec.with_inputs(spec.modality.agree(spec.inputs, experiment, {}, False, Notices()))
    return experiment, build_model(spec).adopt(initial_model(experiment, spec))


def their_features(model, pixels):
    if model.config.model_type == "clip":
        return model.vision_model(pixels).pooler_output
    output = model.base_model(pixels)
    if model.config.model_type == "resnet":
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if model.config.model_type == "vit":
        return states[:, 0]
    return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_sees_an_image_as_in_its_own_library(tmp_path, family):
    from transformers import AutoImageProcessor

    theirs = save(tmp_path, family)
    experiment, model = started({"name": f"hf:{tmp_path}"})
    assert (experiment.method, experiment.model.head) == ("fedavg+lda", "lda")
    assert experiment.train.optimiser == ("sgd" if family == "resnet" else "adamw")
    coarse = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((120, 80), Image.Resampling.BICUBIC)
    wanted = AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt").pixel_values
    picture = decode_picture(("", np.asarray(image)), 32, 3, model.spec.rendering)
    pixels = torch.tensor(picture.pixels)[None]
    prepared = model.preprocessing(pixels)
    torch.testing.assert_close(prepared, wanted, atol=0.04, rtol=0)  # two shades of a byte
    features = their_features(theirs, prepared)
    torch.testing.assert_close(model.extract(pixels), features, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    save(root / "model", "dinov2")
    return {
        "data.source": write_source(root / "images", "folders", LABELS),
        "model.name": f"hf:{root / 'model'}",
        "model.tune": "lora",
        "rounds": 2,
        "partition.clients": 2,
        "train.device": "cpu",
    }


def run(out, keys, **keywords):
    return api.run(None, keys, out=out, engine="inline", **keywords)


@pytest.fixture(scope="module")
def trained(keys, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "run"
    run(out, keys)
    return out


def test_lora_trains_and_sends_the_adapters_and_the_head_alone(keys, trained):
    _, start = started({"name": keys["model.name"], "tune": "lora"})
    before, after = start.arrays(), weights(trained)
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert moved == {name for name in before if ".lora_" in name or name.startswith("head.")}
    size = sum(before[name].nbytes for name in moved)
    whole = sum(array.nbytes for array in before.values())
    last = metrics(trained)[-1]
    assert size <= max(last["bytes_up"], last["bytes_down"]) / 2 < whole - size


def test_a_start_from_a_run_has_its_adapters_in_the_weights(trained):
    _, model = started({"pretrained": str(trained)})
    earlier = api.load_model(trained)
    probes = earlier.inputs.probes()
    assert not any(".lora_" in name for name in model.arrays())
    assert model.spec.rendering == earlier.spec.rendering
    torch.testing.assert_close(model.extract(probes), earlier.extract(probes))


@pytest.mark.exhaustive
def test_it_resumes_and_then_predicts_and_exports_without_its_files(tmp_path, keys, trained):
    import onnxruntime

    copy = shutil.copytree(keys["model.name"].removeprefix("hf:"), tmp_path / "model")
    keys = keys | {"model.name": f"hf:{copy}"}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", keys, report=stop_after(1))
    run(tmp_path / "run", keys, resume=True)
    assert_same(weights(tmp_path / "run"), weights(trained))
    shutil.rmtree(copy)
    model = api.load_model(tmp_path / "run")
    assert len(list(api.predict(model, [keys["data.source"]]))) == 30
    api.export(model, tmp_path / "model.onnx")
    probes = model.inputs.probes()[:2]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [found] = session.run(["logits"], {"images": probes.numpy()})
    np.testing.assert_allclose(found, model(probes).detach(), atol=1e-3, rtol=1e-3)


@pytest.mark.exhaustive
def test_real_sites_train_it_with_their_own_transform(tmp_path, keys, monkeypatch):
    data = {name: write_source(tmp_path / name, "folders", LABELS) for name in ("a", "b")}
    settings = {key: value for key, value in keys.items() if key != "data.source"}
    own = {"data.augment": "own_recipe:crop", "train.loss": "own_recipe:Focal"}
    summary = InlineSites(tmp_path, data, monkeypatch).serve(settings | own)
    assert summary["status"] == "completed"
    assert any(array.any() for name, array in weights(tmp_path / "run").items() if "lora_B" in name)


@pytest.mark.exhaustive
def test_timms_transformers_take_adapters_too():
    model = {"name": "timm:test_vit", "tune": "lora"}
    assert make_experiment({"model": model}).model.pretrained is True
    _, built = started(model | {"pretrained": False})
    trains = [name for name, weight in built.backbone.named_parameters() if weight.requires_grad]
    assert trains
    assert all(".lora_" in name for name in trains)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "no model's own code is run"),
        ({"model_type": "theirs"}, "no model's own code is run"),
        ({"model_type": "timm_wrapper"}, "name it 'timm:NAME'"),
        (
            {"model_type": "shieldgemma2", "vision_config": {"model_type": "timm_wrapper"}},
            "no model's own code is run",
        ),
        ({"num_hidden_layers": 2}, "lacks it"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(tmp_path, keys, change, message):
    copy = shutil.copytree(keys["model.name"].removeprefix("hf:"), tmp_path / "model")
    settings = json.loads((copy / "config.json").read_text())
    stages = {"out_features", "out_indices", "stage_names"}
    kept = {key: value for key, value in settings.items() if key not in stages}
    (copy / "config.json").write_text(json.dumps(kept | change))
    with pytest.raises(InputError, match=message):
        started({"name": f"hf:{copy}"})


def test_settings_that_do_not_fit_say_why(keys):
    with pytest.raises(InputError, match="adapts a pre-trained transformer, and not 'cnn'"):
        started({"tune": "lora"})
    with pytest.raises(InputError, match=r"Set data\.image-size = 40"):
        started({"name": keys["model.name"]}, {"image-size": 36})
    with pytest.raises(InputError, match="'hf:facebook/absent' could not be downloaded"):
        started({"name": "hf:facebook/absent"}, {"source": "digits", "image-size": 32})


def test_no_setting_of_a_peer_names_a_kernel_to_fetch():
    inner = TINY | {"attn_implementation": "theirs/kernel"}
    config = safe_config({"model_type": "clip", "vision_config": inner})
    assert config.vision_config._attn_implementation is None
