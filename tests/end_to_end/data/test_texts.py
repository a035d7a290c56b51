"""Whole runs on texts, with a tiny encoder that is built here."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_same, metrics, stop_after, weights
from inline_sites import InlineSites
from row_files import reviews, run, settings, tiny_encoder, without, write_csv

from fedmeadow import api
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.modalities.text.backbone import TextBackbone
from fedmeadow.common.modalities.text.spec import pack_texts

ROWS = reviews(150)
LORA = {
    "model.tune": "lora",
    "method": "fedavg",
    "model.head": "random",
    "rounds": 3,
    "train.lr": 0.01,
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("texts") / "reviews.csv", ROWS)


@pytest.fixture(scope="module")
def trained(texts, encoder):
    return texts.parent / "run", run(texts, texts.parent / "run", {"model.name": encoder})


def test_by_default_the_head_is_fitted_without_a_round(trained):
    _, summary = trained
    assert (summary["rounds"], summary["accuracy"] > 0.85, summary["truncated_texts"]) == (
        0,
        True,
        0,
    )
    assert "reviews.csv: texts" in summary["notes"][0]


def test_the_features_are_the_mean_of_the_encoders_tokens(trained, encoder):
    from transformers import AutoModel, AutoTokenizer

    folder, some = encoder.removeprefix("hf:"), [row["text"] for row in ROWS[:9]]
    tokens = AutoTokenizer.from_pretrained(folder)(some, padding=True, return_tensors="pt")
    states = AutoModel.from_pretrained(folder).eval()(**tokens).last_hidden_state.detach()
    mean = (states * tokens["attention_mask"][..., None]).sum(1)
    found = api.load_model(trained[0]).extract(torch.from_numpy(pack_texts(some)))
    torch.testing.assert_close(
        found, torch.nn.functional.normalize(mean) * 32**0.5, atol=1e-5, rtol=0
    )


def test_a_trained_head_computes_each_texts_features_once(texts, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMEADOW_CACHE", str(tmp_path / "cache"))
    computed, compute = [], TextBackbone._frozen_features
    monkeypatch.setattr(
        TextBackbone, "_frozen_features", lambda own, new: computed.extend(new) or compute(own, new)
    )
    changes = {"model.name": encoder, "method": "fedavg", "rounds": 6, "train.lr": 0.05}
    assert run(texts, tmp_path / "cold", changes)["auroc"] > 0.85
    run(texts, tmp_path / "warm", changes)
    assert len(computed) == len(set(computed)) >= len({row["text"] for row in ROWS})
    assert_same(weights(tmp_path / "cold"), weights(tmp_path / "warm"))


def test_lora_trains_and_sends_only_adapters_and_the_head(texts, encoder, trained, tmp_path):
    changes = LORA | {"model.name": encoder}
    run(texts, tmp_path / "run", changes)
    tuned, frozen, lines = weights(tmp_path / "run"), weights(trained[0]), metrics(tmp_path / "run")
    moving = {name for name in tuned if ".lora_" in name or name.startswith("head.")}
    for name in tuned.keys() - moving:
        np.testing.assert_array_equal(tuned[name], frozen[name.replace(".base_layer", "")])
    assert all(tuned[name].any() for name in moving)
    assert lines[-1]["train_loss"] < lines[0]["train_loss"]
    size = sum(tuned[name].nbytes for name in moving)
    assert max(lines[-1]["bytes_up"], lines[-1]["bytes_down"]) < 3 * (
        size + 300 * len(moving) + 6000
    )
    with pytest.raises(KeyboardInterrupt):
        run(texts, tmp_path / "resumed", changes, report=stop_after(1))
    api.run(out=tmp_path / "resumed", resume=True, engine="inline")
    assert_same(weights(tmp_path / "resumed"), tuned)


def test_truncated_texts_are_counted(texts, encoder, tmp_path):
    changes = {"model.name": encoder, "model.max-tokens": 8, "partition.scheme": "iid"}
    summary = run(texts, tmp_path, changes | {"partition.clients": 3})
    longer = sum(len(row["text"].split()) + 2 > 8 for row in ROWS)
    assert summary["truncated_texts"] == longer > 0
    assert any(note.startswith(f"{longer} texts are truncated") for note in summary["notes"])


@pytest.mark.exhaustive
def test_the_model_file_is_all_that_a_prediction_needs(texts, encoder, tmp_path):
    from tokenizers import Tokenizer

    copy = shutil.copytree(encoder.removeprefix("hf:"), tmp_path / "encoder")
    run(texts, tmp_path / "run", {"model.name": f"hf:{copy}"})
    shutil.rmtree(copy)
    some = [row["text"] for row in ROWS[:12]]
    (tmp_path / "new.txt").write_text("\n".join(some))
    answers = api.predict(tmp_path / "run", tmp_path / "new.txt", probabilities=True)
    assert (
        np.mean([one["label"] == row["label"] for one, row in zip(answers, ROWS[:12], strict=True)])
        > 0.8
    )
    assert api.evaluate(tmp_path / "run", texts)["accuracy"] > 0.85
    api.export(tmp_path / "run", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    tokens = Tokenizer.from_str(
        session.get_modelmeta().custom_metadata_map["tokenizer"]
    ).encode_batch(some)
    inputs = {
        "input_ids": [one.ids for one in tokens],
        "attention_mask": [one.attention_mask for one in tokens],
    }
    [found] = session.run(["probabilities"], inputs)
    np.testing.assert_allclose(found[:, 0], [one["p_bad"] for one in answers], atol=1e-3)


def test_several_labels_get_rounds_in_place_of_the_closed_form(encoder, tmp_path):
    rows = [row | {"label": row["label"] + "|meal" * ("meal" in row["text"])} for row in ROWS]
    summary = run(write_csv(tmp_path / "rows.csv", rows), tmp_path / "run", {"model.name": encoder})
    assert (summary["method"], summary["rounds"]) == ("fedavg", 10)


def test_diagnose_and_distillation(texts, encoder, tmp_path):
    asked = settings(texts, {"model.name": encoder})
    assert api.diagnose(None, asked, out=tmp_path / "why", engine="inline")["recommended"]
    proxy = write_csv(tmp_path / "proxy.csv", without(reviews(40, 1), "label", "site"))
    changes = LORA | {"model.name": encoder, "rounds": 1, "distill.proxy": str(proxy)}
    run(texts, tmp_path / "distilled", changes | {"method": "feddf"})
    run(texts, tmp_path / "plain", changes)
    heads = [weights(tmp_path / name)["head.weight"] for name in ("distilled", "plain")]
    assert not np.array_equal(*heads)


def with_own_code(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModel": "own.Model"}})
    )
    (folder / "own.py").write_text("raise SystemExit('this ran')")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_own_code, "needs its own code"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "pickle",
        ),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
    ],
)
def test_an_encoder_that_cannot_be_trusted_is_refused(change, message, texts, encoder, tmp_path):
    change(copy := shutil.copytree(encoder.removeprefix("hf:"), tmp_path / "encoder"))
    with pytest.raises(InputError, match=message):
        run(texts, tmp_path / "run", {"model.name": f"hf:{copy}"})


@pytest.mark.exhaustive
@pytest.mark.parametrize("changes", [{}, {"rounds": 1}, {"model.tune": "lora", "rounds": 1}])
@pytest.mark.parametrize("privacy", [{"privacy.secure": True}, {"privacy.epsilon": 8.0}])
def test_under_privacy_the_truncated_texts_are_not_told(privacy, changes, texts, encoder, tmp_path):
    settings = {"model.name": encoder, "model.max-tokens": 8, "data.classes": ["bad", "good"]}
    summary = run(texts, tmp_path, settings | privacy | changes)
    assert (summary["status"], "truncated_texts" in summary) == ("completed", False)
    assert json.loads((tmp_path / "clients" / "east" / "scores.json").read_text())[
        "truncated_texts"
    ]


def test_a_site_alone_trains_as_long_as_a_trained_head_would(texts, encoder, tmp_path):
    changes = {"model.name": encoder, "evaluate.alone": True}
    one_shot = run(texts, tmp_path / "closed", changes)["clients"]
    trained = run(texts, tmp_path / "trained", changes | {"method": "fedavg"})["clients"]
    for key in ("auroc", "ece"):
        assert [one["alone"][key] for one in one_shot] == [one["alone"][key] for one in trained]


def test_auto_ends_with_the_closed_form(texts, encoder, tmp_path):
    summary = run(texts, tmp_path, {"model.name": encoder, "method": "auto", "rounds": 1})
    assert "lda" in summary["method"]


def test_texts_in_a_script_that_the_encoder_lacks_are_refused(trained, encoder, tmp_path):
    rows = [{"text": f"这家酒店很好 {n}", "label": ("good", "bad")[n % 2]} for n in range(30)]
    foreign = [row | {"site": "south"} for row in rows]
    mixed = write_csv(tmp_path / "mixed.csv", ROWS + foreign)
    with pytest.raises(InputError, match=r"unknown tokens.*model\.name.*100%"):
        run(mixed, tmp_path / "run", {"model.name": encoder})
    file = write_csv(tmp_path / "new.csv", rows)
    for use in (api.predict, api.evaluate):
        with pytest.raises(InputError, match="unknown tokens"):
            use(trained[0], file)
    result = api.evaluate(trained[0], file, {"data.strict": False})
    assert any("30 texts are in a script" in caveat for caveat in result["caveats"])


def test_a_real_site_refuses_texts_that_the_encoder_cannot_read(encoder, tmp_path, monkeypatch):
    rows = [{"text": f"这家酒店很好 {n}", "label": ("good", "bad")[n % 2]} for n in range(30)]
    files = {name: write_csv(tmp_path / f"{name}.csv", rows[n:]) for n, name in enumerate("abc")}
    with pytest.raises((InputError, RunError), match=r"unknown tokens.*model\.name") as refusal:
        InlineSites(tmp_path, files, monkeypatch).serve({"model.name": encoder})
    assert "100%" not in str(refusal.value)
