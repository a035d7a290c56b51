"""Choosing a round, sealing the test set, extending a run, and logging it to MLflow."""

import os

import pytest
import torch
from helpers import (
    assert_same,
    at_any_cost,
    federation_of,
    interrupted,
    metrics,
    quick_run,
    weights,
)
from rare_data import study, write_rare_finding
from sklearn.metrics import roc_auc_score
from threaded_sites import NAMES, SETTINGS

from fedmeadow import api
from fedmeadow.common.errors import InputError

# At this rate the score goes up and down.
NOISY = {"rounds": 6, "train.lr": 0.7, "data.validation": 0.2, "method": "lda"}


@pytest.mark.parametrize("score", ["auroc", "balanced_accuracy"])
def test_the_best_round_is_released_also_after_a_resume(tmp_path, score):
    changes = NOISY | {"evaluate.select": score}
    summary = quick_run(interrupted(tmp_path / "run", changes, 5), changes, resume=True)
    by_round = [line[f"validation_{score}"] for line in metrics(tmp_path / "run")]
    best = by_round.index(max(by_round)) + 1
    assert summary["selected"]["round"] == best < 6
    quick_run(tmp_path / "short", NOISY | {"rounds": best})
    assert_same(weights(tmp_path / "run"), weights(tmp_path / "short"))


def test_a_sealed_test_set_is_scored_only_at_the_end(tmp_path):
    changes = {"data.validation": 0.2}
    sealed = quick_run(tmp_path / "sealed", changes | {"evaluate.sealed": True})
    assert at_any_cost(sealed) == quick_run(tmp_path / "open", changes)
    for line in metrics(tmp_path / "sealed"):
        assert ("validation_accuracy" in line, "accuracy" in line) == (True, False)


def test_dealt_clients_are_scored_as_one_test_set(tmp_path):
    summary, data = quick_run(tmp_path), federation_of({})
    model = api.load_model(tmp_path, factory="helpers:mlp")
    chances = model(torch.tensor(data.pool.inputs(data.test))).double().softmax(1).detach()
    area = roc_auc_score(data.pool.labels[data.test], chances, multi_class="ovr")
    assert summary["auroc"] == pytest.approx(area, abs=0.003)


@pytest.mark.parametrize("method", ["fedavgm+ccvr+alignment", "scaffold", "ditto"])
@pytest.mark.sampled
def test_an_extended_run_has_the_weights_of_a_long_one(tmp_path, method):
    changes = {"method": method} | ({"model.name": "convnet"} if "alignment" in method else {})
    changes |= {"data.limit": 200}
    quick_run(tmp_path / "short", changes | {"rounds": 2})
    summary = api.run(None, {"rounds": 4}, out=tmp_path / "short", resume=True, engine="inline")
    long = quick_run(tmp_path / "long", changes | {"rounds": 4})
    assert_same(weights(tmp_path / "short"), weights(tmp_path / "long"))
    assert (summary["rounds"], summary["clients"]) == (4, long["clients"])
    assert len(metrics(tmp_path / "short")) == 4


def test_extending_says_what_it_cannot_keep(tmp_path):
    cosine = {"train.schedule": "cosine"}
    quick_run(tmp_path, cosine)
    for changes, message in (({"rounds": 2}, "rounds was 3"), ({"rounds": 4, "seed": 1}, "seed")):
        with pytest.raises(InputError, match=message):
            quick_run(tmp_path, cosine | changes, resume=True)
    assert "cosine" in quick_run(tmp_path, cosine | {"rounds": 4}, resume=True)["caveats"][0]
    (tmp_path / "checkpoint" / "state.safetensors").unlink()
    with pytest.raises(InputError, match="cannot be extended"):
        quick_run(tmp_path, cosine | {"rounds": 5}, resume=True)


def test_extending_names_a_candidate_that_a_long_run_would_not_score(tmp_path):
    changes = {"data.validation": 0.2, "evaluate.select": "accuracy", "evaluate.every": 2}
    assert quick_run(tmp_path, changes)["selected"]["round"] == 3
    summary = quick_run(tmp_path, changes | {"rounds": 4}, resume=True)
    assert summary["caveats"][0].startswith("Round 3 can be selected only because")


@pytest.mark.exhaustive
def test_real_sites_calibrate_choose_and_extend_to_one_model(sites):
    changes = {"data.validation": 0.2, "evaluate.calibrate": True, "evaluate.select": "auroc"}
    changes |= {"evaluate.positive": 3, "evaluate.sensitivity": 0.9, "evaluate.sealed": True}
    changes |= {"evaluate.alone": True, "method": "fedavg+lda"}
    first = SETTINGS["rounds"]
    opened = f"The sealed test set was scored after round {first}, and training went on."
    for rounds, caveats in ((first, []), (first + 1, [opened])):
        sites.join(*NAMES)
        summary = sites.serve(changes | {"rounds": rounds}, resume=True)
        assert (summary["rounds"], summary["caveats"]) == (rounds, caveats)
    assert summary["validation"]["classes"][3]["sensitivity"] >= 0.9
    assert all(client["gain"]["auroc"] is not None for client in summary["clients"])
    copies = [file.read_bytes() for file in sites.root.rglob("model.safetensors")]
    assert (len(copies), len(set(copies))) == (len(NAMES) + 1, 1)


def test_real_sites_keep_a_test_set_that_is_always_sealed(sites):
    sites.join(*NAMES)
    summary = sites.serve({"data.validation": 0.2, "evaluate.sealed": "always", "rounds": 1})
    assert summary["validation_accuracy"] is not None
    assert {summary["accuracy"], *(one["accuracy"] for one in summary["clients"])} == {None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluate.calibrate": True, "data.validation": 0}, "needs validation examples"),
        ({"evaluate.sensitivity": 0.9}, r"Name it in evaluate\.positive"),
        ({"evaluate.positive": "ten"}, "is not a class"),
        ({"evaluate.select": "auroc", "method": "ditto"}, "cannot go back"),
        ({"evaluate.select": "auroc", "evaluate.every": 0}, "has no choice"),
        ({"evaluate.calibrate": True, "method": "local"}, "needs a global model"),
    ],
)
def test_what_cannot_be_done_is_refused_before_round_1(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        quick_run(tmp_path, {"data.validation": 0.2} | changes)
    assert not (tmp_path / "config.toml").exists()


def test_a_run_warns_of_a_class_that_its_models_miss(tmp_path):
    source = write_rare_finding(tmp_path / "data", 600)
    blind = quick_run(tmp_path / "a", study(source) | {"method": "fedavg", "rounds": 1})
    assert "never predicts cancer" in blind["warnings"][0]
    assert blind["accuracy"] == blind["baseline"]["accuracy"]
    summary = quick_run(tmp_path / "b", study(source) | {"method": "lda+prior"})
    assert summary["personal"]["accuracy"] > summary["accuracy"]
    assert any("personal models find only" in text for text in summary["warnings"])


def test_mlflow_gets_one_run_across_a_resume_and_sends_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "MLFLOW" not in k})
    interrupted(tmp_path, {"log.mlflow": True}, 2)
    summary = quick_run(tmp_path, {"log.mlflow": True}, resume=True)
    import mlflow
    from mlflow.telemetry import get_telemetry_client

    assert (os.environ["MLFLOW_DISABLE_TELEMETRY"], get_telemetry_client()) == ("true", None)
    client = mlflow.MlflowClient((tmp_path / "mlruns").as_uri())
    [run] = client.search_runs([client.get_experiment_by_name("fedmeadow").experiment_id])
    losses = [one.value for one in client.get_metric_history(run.info.run_id, "train_loss")]
    assert losses == [line["train_loss"] for line in metrics(tmp_path)]
    assert (run.info.status, run.data.metrics["released/auroc"]) == ("FINISHED", summary["auroc"])
