"""A text encoder reads and pools as its files say, or is refused."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch
from row_files import reviews, run, settings, tiny_encoder, write_csv
from tokenizers import Tokenizer

from fedmeadow import api
from fedmeadow.common.config.settings import Model
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.text.hub import describe_encoder
from fedmeadow.common.modalities.text.spec import pack_texts

ROWS = reviews(60)
TEXTS = [row["text"] for row in ROWS[:9]]
POOLING = "1_Pooling/config.json"
MODULES = "modules.json"
READING = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
PROMPT = {"prompts": {"query": "meal "}, "default_prompt_name": "query"}
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Path(tiny_encoder(tmp_path_factory.mktemp("encoder")).removeprefix("hf:"))


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "encoder")


def add_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def modules(*kinds):
    return [
        {"path": f"{place}_{kind}" if place else "", "type": f"sentence_transformers.models.{kind}"}
        for place, kind in enumerate(kinds)
    ]


def describe(source, **keys):
    return describe_encoder(Model(name=f"hf:{source}", **keys))


def train(folder, changes=None):
    texts = write_csv(folder.parent / "reviews.csv", ROWS)
    summary = run(texts, folder.parent / "run", {"model.name": f"hf:{folder}"} | (changes or {}))
    return summary, api.load_model(folder.parent / "run")


def reference(folder, texts, token):
    """Return one token's features of each text, from transformers alone and without padding."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder).eval()
    states = [model(**tokenizer(text, return_tensors="pt"))[0][0, token] for text in texts]
    return torch.nn.functional.normalize(torch.stack(states).detach()) * 32**0.5


def features(model, texts):
    return model.extract(torch.from_numpy(pack_texts(texts)))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling_mode": "cls"}, "first"),
        ({"pooling_mode": ["lasttoken"]}, "last"),
        ({"pooling_mode": "mean"}, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": False}, "last"),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, "mean"),
        ({"word_embedding_dimension": 32}, "mean"),
    ],
)
def test_both_forms_of_the_pooling_are_read(config, expected, folder):
    add_files(folder, {POOLING: config})
    assert describe(folder).pooling == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({POOLING: {"pooling_mode_max_tokens": True}}, "pools its tokens by 'max'"),
        ({POOLING: {"pooling_mode": "weightedmean"}}, "by 'weightedmean'"),
        ({POOLING: {"pooling_mode": ["cls", "mean"]}}, "by 'cls and mean'"),
        ({POOLING: {"include_prompt": False}, PROMPTS: PROMPT}, "leaves its prompt out"),
        ({POOLING: {}, MODULES: modules("Transformer", "Pooling", "Dense")}, "kind '.*Dense'"),
        ({MODULES: modules("Transformer", "Pooling")}, "lacks 1_Pooling/config.json"),
        ({POOLING: ["cls"]}, "cannot be read: .*config.json"),
        ({READING: {"max_seq_length": "long"}}, "cannot be read: .*max_seq_length"),
    ],
)
def test_what_cannot_be_followed_is_refused_until_a_pooling_is_named(files, message, folder):
    add_files(folder, files)
    with pytest.raises(InputError, match=message):
        describe(folder)
    assert describe(folder, pooling="last").pooling == "last"


@pytest.mark.exhaustive
def test_the_last_token_after_the_prompt_serves_in_a_run_and_in_onnx(folder):
    add_files(folder, {POOLING: {"pooling_mode": "lasttoken"}, PROMPTS: PROMPT})
    summary, model = train(folder)
    expected = reference(folder, [f"meal {text}" for text in TEXTS], token=-1)
    torch.testing.assert_close(features(model, TEXTS), expected, atol=1e-5, rtol=0)
    assert any("'meal '" in note and "its last token" in note for note in summary["notes"])

    api.export(model, folder.parent / "model.onnx")
    session = onnxruntime.InferenceSession(folder.parent / "model.onnx")
    tokenizer = Tokenizer.from_str(session.get_modelmeta().custom_metadata_map["tokenizer"])
    batch = tokenizer.encode_batch(TEXTS)
    inputs = {
        "input_ids": [text.ids for text in batch],
        "attention_mask": [text.attention_mask for text in batch],
    }
    (logits,) = session.run(["logits"], inputs)
    np.testing.assert_allclose(logits, model.classify(expected).detach(), atol=1e-2)


def test_a_cased_tokenizer_gets_lower_case_where_the_files_ask(folder):
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    cased = stored | {"do_lower_case": False}
    add_files(folder, {"tokenizer_config.json": cased, POOLING: {"pooling_mode_cls_token": True}})
    shouted = [text.upper() for text in TEXTS]
    expected = reference(folder, TEXTS, token=0)
    assert not torch.allclose(reference(folder, shouted, token=0), expected, atol=1e-5)

    add_files(folder, {READING: {"do_lower_case": True}})
    _, model = train(folder)
    torch.testing.assert_close(features(model, shouted), expected, atol=1e-5, rtol=0)


def test_the_files_length_and_prompt_hold_unless_others_are_set(folder):
    add_files(folder, {READING: {"max_seq_length": 8}, PROMPTS: PROMPT})
    encoder = describe(folder)
    assert encoder.max_tokens == 8
    assert encoder.prompt == "meal "
    encoder = describe(folder, max_tokens=20, prompt="good ")
    assert encoder.max_tokens == 20
    assert encoder.prompt == "good "


@pytest.mark.parametrize(
    ("prompt", "message"), [("meal [SEP] ", "special token"), ("meal " * 40, "leaves none")]
)
def test_a_prompt_that_would_spoil_the_texts_is_refused(prompt, message, folder):
    add_files(folder, {PROMPTS: PROMPT | {"prompts": {"query": prompt}}})
    with pytest.raises(InputError, match=message):
        describe(folder)


@pytest.fixture
def cached(plain, tmp_path, monkeypatch):
    """The Hub's cache as transformers leaves it: with the configuration, weights and tokenizer."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("FEDMEADOW_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "hub" / "models--example--encoder"
    shutil.copytree(plain, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository


def test_a_partial_cache_is_refused_without_a_connection(cached):
    with pytest.raises(InputError, match=r"only a part of .*Run once with a connection"):
        describe("example/encoder")


def test_a_partial_cache_is_completed_once(cached, monkeypatch):
    def download(_repository, file, revision):
        add_files(cached / "snapshots" / revision, {file: {"pooling_mode_cls_token": True}})
        return cached / "snapshots" / revision / file

    with monkeypatch.context() as connected:
        connected.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [POOLING])
        connected.setattr(huggingface_hub, "hf_hub_download", download)
        assert describe("example/encoder").pooling == "first"
    assert describe("example/encoder").pooling == "first"


def test_a_comparison_notices_other_weights_under_the_same_name(folder, tmp_path):
    from safetensors.torch import load_file, save_file

    texts = write_csv(tmp_path / "reviews.csv", ROWS)
    asked = settings(texts, {"model.name": f"hf:{folder}"})
    keywords = {"methods": ["lda"], "out": tmp_path / "comparison", "engine": "inline"}
    api.compare(None, asked, **keywords)
    weights = load_file(folder / "model.safetensors")
    save_file({name: -array for name, array in weights.items()}, tmp_path / "other.safetensors")
    (tmp_path / "other.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(InputError, match="cannot be compared with new runs"):
        api.compare(None, asked, seeds=2, **keywords)
