"""What a method declares decides where it may run."""

import numpy as np
import pytest
from helpers import QUICK
from outside import install

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError, PrivacyError
from fedmeadow.common.tasks.registry import targets_type
from fedmeadow.methods import ANY_TASK, Declaration, Part
from fedmeadow.strategies.experiment import for_task, make_experiment
from fedmeadow.strategies.registry import METHODS, make_part
from fedmeadow.strategies.support import check_private_methods, methods_for


class Silent(Part):
    name = "silent"


class Noop(Part):
    name = "noop"
    declares = Declaration(tasks=ANY_TASK, private_under=("example",))


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    install(monkeypatch, Silent, Noop)


@pytest.fixture
def findings(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 255, (60, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=rng.integers(0, 2, (60, 3)))
    settings = {key: value for key, value in QUICK.items() if key != "method"}
    return settings | {"data.source": str(tmp_path / "data.npz"), "rounds": 1}


def test_an_outside_method_runs_on_the_tasks_that_it_declares(findings, tmp_path):
    summary = api.run(None, findings | {"method": "noop"}, out=tmp_path / "a", engine="inline")
    assert (summary["status"], summary["task"]) == ("completed", "multi-label")
    refusal = r"'silent' does not support .* from: fedavg, .*, noop\. .*Declaration\(tasks="
    with pytest.raises(InputError, match=refusal):
        api.run(None, findings | {"method": "silent"}, out=tmp_path / "b", engine="inline")


def test_these_methods_support_several_labels():
    expected = (
        "fedavg fedavgm fedadam fedprox fednova scaffold moon fedpw fedheal afl qfedavg median "
        "trimmed-mean ditto fedrep fedbabu heterofl fedrolex central local glm noop "
        "fedbn feddyn fedsam"
    )
    assert set(methods_for("multi-label")) == set(expected.split())
    assert "multi-label" not in make_part("fedrolex", {"masked-loss": True}).declares.tasks


@pytest.mark.parametrize(
    ("unit", "only_there"),
    [
        ("example", {"median", "trimmed-mean", "fedheal"}),
        ("client", {"balanced-softmax", "class-weights", "fedlc", "fedrod", "moon", "fedsam"}),
    ],
)
def test_these_methods_are_private(unit, only_there):
    either = {"fedavg", "fedprox", "fedavgm", "fedadam", "fedbabu", "ditto", "lda"}
    private = {name for name in METHODS if unit in make_part(name, {}).declares.private_under}
    assert private == either | only_there


def test_only_a_simulation_takes_an_outside_methods_word_on_privacy():
    check_private_methods({"noop": {}}, "example", real=False)
    for name, real in (("noop", True), ("silent", False), ("unknown", True)):
        with pytest.raises(PrivacyError, match="has not been accounted for"):
            check_private_methods({name: {}}, "example", real)


@pytest.mark.parametrize("score", ["aurok", "ece"])
def test_a_score_that_no_task_selects_by_is_refused_at_once(score):
    with pytest.raises(InputError, match=r"is not known\. .*auroc"):
        make_experiment(read_tables(None, {"evaluate.select": score}))


@pytest.mark.parametrize(
    ("given", "rounds"),
    [
        ({}, 15),
        ({"data.kind": "table", "model.name": "mlp"}, 20),
        ({"data.kind": "text"}, 10),
        ({"data.kind": "text", "rounds": 0}, 10),
        ({"data.kind": "text", "model.tune": "lora"}, 10),
        ({"model.name": "resnet18", "model.pretrained": True}, 15),
    ],
)
def test_defaults_fall_back_to_what_the_task_supports(given, rounds):
    planned = make_experiment(read_tables(None, given))
    found = for_task(planned, "multi-label", planned.to_flat().keys() - given.keys())
    named = make_experiment(read_tables(None, given | {"data.task": "multi-label"}))
    for experiment in (found, named):
        assert (experiment.method, experiment.model.head) == ("fedavg", "random")
        assert experiment.rounds == rounds


def test_the_command_of_a_run_that_fell_back_resumes_it(findings, tmp_path):
    api.run(None, QUICK | {"rounds": 0}, out=tmp_path / "start", engine="inline")
    settings = findings | {"model.pretrained": tmp_path / "start"}
    first = api.run(None, settings, out=tmp_path / "run", engine="inline")
    assert first["method"] == "fedavg"
    longer = settings | {"rounds": 2}
    assert api.run(None, longer, out=tmp_path / "run", resume=True, engine="inline")["rounds"] == 2


def test_a_task_has_defaults_of_its_own(findings, tmp_path, monkeypatch):
    monkeypatch.setattr(targets_type("multi-label"), "defaults", {"train.clip": 2.0})
    named = {"data.task": "multi-label"}
    for given, clip in (({}, 0), (named, 2), (named | {"train.clip": 3.0}, 3)):
        assert make_experiment(read_tables(None, given)).train.clip == clip
    for rounds in (1, 2):  # the second time, the same command resumes the run
        asked = findings | {"rounds": rounds}
        api.run(None, asked, out=tmp_path / "run", resume=True, engine="inline")
        assert read_tables(tmp_path / "run" / "config.toml", {})["train"]["clip"] == 2
