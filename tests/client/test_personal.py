"""Personal models, their scores, and the scores by class."""

import json

import numpy as np
import pytest
import torch
from helpers import assert_same, federation_of, only, quick_run, weights, write_class_folders
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.cli.main import app
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.classification.lead import frequency_groups

TAIL = {"partition.imbalance": 10, "partition.alpha": 0.2, "rounds": 6, "train.lr": 0.05}


def recalls(logits, labels):
    return np.array([(logits[labels == c].argmax(1) == c).mean() for c in range(10)])


def evaluate(model, data):
    return model(torch.tensor(data.pool.inputs(data.test))).detach().numpy(), data.pool.labels[
        data.test
    ]


@pytest.mark.parametrize(("classes", "sizes"), [(10, [3, 3, 4]), (100, [30, 31, 39])])
def test_groups_follow_the_cumulative_share_of_training_examples(classes, sizes):
    counts = [int(50_000 / classes * 100 ** (-c / (classes - 1)) + 1e-9) for c in range(classes)]
    expected = np.repeat(["many", "medium", "few"], sizes).tolist()
    assert frequency_groups(counts) == expected
    assert frequency_groups(counts[::-1])[-1] == "many"


def test_an_empty_group_has_no_score(tmp_path):
    summary = quick_run(tmp_path, {"rounds": 0, "method": "lda"})
    assert summary["groups"]["few"] is None
    assert summary["groups"]["many"] > 0.5


@pytest.mark.parametrize(
    ("method", "mask"),
    [
        ("fedavg", True),
        ("fedavg", False),
        ("prior", True),
        ("lda+prior", True),
        ("fedloge+prior", True),
    ],
)
@pytest.mark.sampled
def test_scores_equal_their_definitions(tmp_path, method, mask):
    summary = quick_run(tmp_path, TAIL | {"method": method, "personal.mask": mask})
    data = federation_of(TAIL)
    logits, labels = evaluate(api.load_model(tmp_path, factory="helpers:mlp"), data)
    counts = np.array(
        [np.bincount(data.pool.labels[h.train], minlength=10) for h in data.clients.values()]
    )
    assert (counts == 0).any()

    by_class = summary["classes"]
    assert [row["samples"] for row in by_class] == counts.sum(0).tolist()
    assert [row["accuracy"] for row in by_class] == pytest.approx(recalls(logits, labels))
    few = [row["accuracy"] for row in by_class if row["group"] == "few"]
    assert summary["groups"]["few"] == pytest.approx(np.mean(few))

    expected = []
    for own in counts:
        offset = np.where((own == 0) & mask, -np.inf, 0)
        if "prior" in method:
            offset += np.log(own.clip(min=1)) - (np.log(counts.sum(0)) if method == "prior" else 0)
        expected.append(recalls(logits + offset, labels) @ own / own.sum())
    assert [c["personal_accuracy"] for c in summary["clients"]] == pytest.approx(expected)
    assert summary["personal_accuracy"] == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("method", ["fedloge", "prior", "fedetf", "fedrep", "ditto", "local+prior"])
@pytest.mark.sampled
def test_each_clients_file_scores_what_the_summary_says(tmp_path, method):
    summary, data = quick_run(tmp_path, TAIL | {"method": method}), federation_of(TAIL)
    for client in summary["clients"]:
        model = api.load_model(tmp_path / "clients" / client["name"], factory="helpers:mlp")
        logits, labels = evaluate(model, data)
        own = data.pool.labels[data.clients[client["name"]].train]
        assert set(logits.argmax(1)) <= set(own)
        assert client["personal_accuracy"] == pytest.approx(recalls(logits, labels)[own].mean())


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    data = write_class_folders(root / "data", {"ant": 20, "bee": 20, "cat": 20, "dog": 20})
    quick_run(
        root / "run", {"data.source": data, "model.name": "convnet", "method": "fedloge+ccvr"}
    )
    return root / "run"


def test_a_late_client_adapts_the_released_model_with_one_command(tmp_path, released):
    # This site's images of dogs look like the federation's of bees.
    for split in ("train", "test"):
        write_class_folders(tmp_path / "site" / split, {"cat": 100, "Dog": 100}, size=12)
    to = tmp_path / "mine.safetensors"
    arguments = ["adapt", str(released), str(tmp_path / "site"), "--to", str(to)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "100.00 % after" in result.stdout
    assert "100.00 % before" not in result.stdout
    model = api.load_model(to)
    assert model.spec.classes == ("ant", "bee", "cat", "dog")
    assert model.offset is None
    api.adapt(
        released, tmp_path / "site", to=tmp_path / "masked", overrides={"personal.mask": True}
    )
    assert api.load_model(tmp_path / "masked").offset.tolist() == [-np.inf, -np.inf, 0, 0]
    assert_same(only("backbone.", model.arrays()), only("backbone.", weights(released)))
    assert json.loads((released / "summary.json").read_text())["status"] == "completed"
    assert CliRunner().invoke(app, arguments).exit_code == 2  # it overwrites nothing


def test_adapting_names_an_unknown_class_or_key(tmp_path, released):
    site = write_class_folders(tmp_path / "site", {"cats": 2})
    with pytest.raises(InputError, match=r"class 'cats'.*Did you mean 'cat'"):
        api.adapt(released, site, to=tmp_path / "m")
    for key in ("train.epoch", "data.limit", "train"):
        with pytest.raises(InputError, match=key.split(".")[0]):
            api.adapt(released, site, to=tmp_path / "m", overrides={key: 1})
    assert not (tmp_path / "m").exists()
