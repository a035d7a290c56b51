import csv
import json
import tomllib

import numpy as np
import pytest
from helpers import QUICK, as_flags, quick_run
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.analysis.advice import advise
from fedmeadow.cli.main import app
from fedmeadow.common.config.settings import Experiment, Model

BY_RULES = {"auto.held-out": 0.0}  # test_auto_trials.py has the trials
CONVNET = {"model.name": "convnet", "data.limit": 400}


def diagnose(out, changes):
    return api.diagnose(None, QUICK | BY_RULES | changes, out=out, engine="inline")


@pytest.mark.parametrize(
    ("changes", "recommended"),
    [
        ({"partition.scheme": "iid"}, "fedavg"),
        ({"partition.scheme": "iid", "partition.clients": 100}, "fedavg"),
        ({"partition.alpha": 0.1}, "ccvr+prior"),
        ({"partition.scheme": "iid", "partition.imbalance": 20}, "ccvr"),
        (CONVNET | {"partition.scheme": "iid", "model.widths": [1, 0.5]}, "heterofl"),
    ],
)
@pytest.mark.sampled
def test_the_recommendation_follows_the_federation(tmp_path, changes, recommended):
    assert diagnose(tmp_path, changes)["recommended"] == recommended


def test_a_probe_leaves_a_sealed_test_set_unscored(tmp_path):
    sealed = diagnose(tmp_path / "sealed", {"evaluate.sealed": True})
    usual = diagnose(tmp_path / "open", {})
    assert (sealed["caveats"], sealed["measures"]) == ([], usual["measures"])
    assert sealed["probe"]["scores"] == usual["probe"]["scores"]
    probe = json.loads((tmp_path / "sealed" / "probe" / "summary.json").read_text())
    assert (probe["tested"], probe["accuracy"], probe["personal_accuracy"]) == (0, None, None)
    ready = tomllib.loads((tmp_path / "sealed" / "experiment.toml").read_text())
    assert ready["evaluate"]["sealed"] is True


def test_domains_are_found_in_the_images(tmp_path):
    digits = load_digits()
    images = (digits.images * 15).astype(np.uint8)
    np.savez(tmp_path / "a.npz", images=images[:900], labels=digits.target[:900])
    np.savez(tmp_path / "b.npz", images=255 - images[900:], labels=digits.target[900:])
    sources = {"data.source": [tmp_path / "a.npz", tmp_path / "b.npz"]}
    apart = diagnose(tmp_path / "apart", sources | {"partition.scheme": "domains"})
    mixed = diagnose(tmp_path / "mixed", sources | {"partition.scheme": "iid"})
    assert (apart["recommended"], mixed["recommended"]) == ("fedpw", "fedavg")


def test_the_command_writes_a_report_and_an_experiment_that_runs(tmp_path):
    settings = QUICK | CONVNET | BY_RULES
    settings |= {"partition.alpha": 0.1, "lda.secure": True, "lda.min-count": 2}
    arguments = ["diagnose", "--engine", "inline", "--out", str(tmp_path), *as_flags(settings)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.stdout.startswith("Label skew")
    diagnosis = json.loads((tmp_path / "diagnosis.json").read_text())
    assert f"Recommended: {diagnosis['recommended']}" in result.stdout
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Use ccvr+prior", "Misaligned", "CKA", "Head norms"))
    ready = tomllib.loads((tmp_path / "experiment.toml").read_text())
    assert ready["ccvr"] == {"samples": 100, "secure": True, "min-count": 2}
    summary = api.run(tmp_path / "experiment.toml", out=tmp_path / "run", engine="inline")
    assert (summary["method"], summary["rounds"]) == ("ccvr+prior", QUICK["rounds"])
    assert CliRunner().invoke(app, arguments).exit_code == 2  # it overwrites nothing


@pytest.mark.parametrize(
    ("measures", "model", "upload", "recommended"),
    [
        ({"domain_shift": 0.5, "size_imbalance": 8}, Model(), 0, "fedavg"),
        ({"domain_shift": 0.5, "label_skew": 0.5}, Model(), 0, "ccvr+prior"),
        ({"domain_shift": 0.5, "tail": 50}, Model(), 10**9, "fedpw+lda"),
        ({"tail": 50}, Model(pretrained=True), 0, "lda"),
    ],
)
def test_rules_that_hold_a_method_back(measures, model, upload, recommended):
    calm = {"label_skew": 0, "tail": 1, "domain_shift": 0, "size_imbalance": 1}
    assert advise(calm | measures, Experiment(model=model), upload).recommended == recommended


@pytest.mark.exhaustive
def test_a_trained_start_outranks_a_random_one(tmp_path):
    quick_run(tmp_path / "trained", CONVNET | {"partition.scheme": "iid", "rounds": 10})
    settings = QUICK | CONVNET | {"train.lr": 0.1}
    keywords = {"candidates": [tmp_path / "trained"], "rounds": 5, "engine": "inline"}
    first, second = api.rank(None, settings, out=tmp_path / "ranking", **keywords)
    assert (first["candidate"], first["rank"]) == (str(tmp_path / "trained"), 1)
    assert (second["candidate"], second["rank"]) == ("random convnet", 2)
    assert first["validation_accuracy"] > second["validation_accuracy"]
    with (tmp_path / "ranking" / "ranking.csv").open() as file:
        assert [row["rank"] for row in csv.DictReader(file)] == ["1", "2"]


def test_clients_with_a_limit_count_in_the_labels(tmp_path):
    changes = CONVNET | {"partition.alpha": 0.05, "model.widths": [1, 0.5]}
    limited = diagnose(tmp_path / "limited", changes | {"model.limits": [1, 0.5, 0.5, 0.5]})
    assert (
        limited["measures"]["label_skew"]
        == diagnose(tmp_path / "free", changes)["measures"]["label_skew"]
    )
