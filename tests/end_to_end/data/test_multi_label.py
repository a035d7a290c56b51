"""A run on images with several findings, from its scores to its ONNX file."""

import json

import numpy as np
import onnxruntime
import pytest
from data_files import write_image, write_rows
from helpers import QUICK, assert_close, weights
from inline_sites import InlineSites
from PIL import Image
from privacy_audit import seeded_noise
from sklearn import metrics
from threaded_sites import NAMES as SITES

from fedmeadow import api
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.classification.scoring import ClassScoring
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import Outputs
from fedmeadow.strategies.support import methods_for

FINDINGS = ["edema", "mass", "nodule"]
FACTORY = QUICK["model.name"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Each finding faintly brightens a band. The last site never has the first finding."""
    root, rng = tmp_path_factory.mktemp("findings"), np.random.default_rng(0)
    marks = rng.random((3, 120, 3)) < [0.4, 0.25, 0.15]
    marks[2, :, 0] = False
    for site, own in zip(SITES, marks, strict=True):
        rows = [("path", "label", "split")]
        for number, row in enumerate(own):
            bands = np.pad(np.repeat(row, 2), (0, 2))[:, None]
            write_image(
                root / site / f"{number}.png", np.uint8(rng.integers(190, size=(8, 8)) + 40 * bands)
            )
            cell = "|".join(np.array(FINDINGS)[row]) or "No Finding"
            rows.append((f"{number}.png", cell, "test" if number < 40 else "train"))
        write_rows(root / site / "list.csv", rows)
    return root, marks[:, :40].reshape(-1, 3)


def settings(study, changes=None):
    own = {"data.source": str(study[0]), "partition.scheme": "column", "train.lr": 0.3}
    return QUICK | own | {"train.batch-size": 10, "data.classes": FINDINGS} | (changes or {})


def run(study, out, changes=None, **keywords):
    return api.run(None, settings(study, changes), out=out, engine="inline", **keywords)


def test_its_scores_are_scikit_learns_of_what_predict_and_onnx_say(study, tmp_path):
    changes = {"data.validation": 0.3, "evaluate.sensitivity": 0.8, "evaluate.alone": True}
    summary, (root, truth) = run(study, out := tmp_path / "run", changes), study
    assert (summary["method"], summary["task"], summary["score"]) == (
        "fedavg",
        "multi-label",
        "auroc",
    )
    assert run(study, out, changes, resume=True) == summary
    model = api.load_model(out, factory=FACTORY)
    files = [root / site / f"{number}.png" for site in SITES for number in range(40)]
    rows = api.predict(model, files, probabilities=True)
    chances = np.array([[row[f"p_{name}"] for name in FINDINGS] for row in rows])
    said = np.array([[name in row["label"].split("|") for name in FINDINGS] for row in rows])
    for k, one in enumerate(summary["classes"]):
        assert one["auroc"] == pytest.approx(
            metrics.roc_auc_score(truth[:, k], chances[:, k]), abs=0.003
        )
        assert one["auprc"] == pytest.approx(
            metrics.average_precision_score(truth[:, k], chances[:, k]), abs=0.01
        )
        assert one["ppv"] == pytest.approx(metrics.precision_score(truth[:, k], said[:, k]))
        assert summary["validation"]["classes"][k]["sensitivity"] >= 0.8
    assert summary["auroc"] > 0.75
    assert summary["accuracy"] == pytest.approx(1 - metrics.hamming_loss(truth, said))
    balanced = np.mean(list(map(metrics.balanced_accuracy_score, truth.T, said.T)))
    assert summary["balanced_accuracy"] == pytest.approx(balanced)
    assert summary["personal"]["balanced_accuracy"] == pytest.approx(balanced)
    assert [one["tested"] for one in summary["clients"]] == [40] * 3
    outside = api.evaluate(model, root, {"partition.scheme": "column"}, split="test")
    assert outside["balanced_accuracy"] == pytest.approx(balanced)
    assert outside["intervals"]["auroc"] == pytest.approx(summary["intervals"]["auroc"], abs=1e-3)

    api.export(model, tmp_path / "model.onnx")
    images = np.stack([np.array(Image.open(file)) for file in files])[..., None]
    _, exported, answers = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"images": images}
    )
    assert exported == pytest.approx(chances, abs=1e-5)
    assert np.array_equal(answers, said)
    assert "By finding" in (out / "report.html").read_text()
    assert api.publish(out, tmp_path / "paper")
    adapted = api.adapt(out, root / SITES[2], to=tmp_path / "own.safetensors", factory=FACTORY)
    assert adapted["personal_accuracy"] > 0.8


def test_a_real_site_that_never_has_a_finding_is_refused(study, tmp_path, monkeypatch):
    real = InlineSites(tmp_path, {name: study[0] / name for name in SITES}, monkeypatch)
    with pytest.raises(InputError, match="'edema' never occurs at client-2"):
        real.serve(QUICK | {"partition.clients": 3})


def test_real_sites_give_the_simulations_model(study, sites, tmp_path):
    sites.data = {name: study[0] / name for name in SITES}
    sites.join(*SITES)
    changes = settings(study, {"method": "fedavg", "partition.clients": 3})
    real, simulated = sites.serve(changes), run(study, tmp_path / "twin", changes)
    assert_close(weights(sites.out), weights(tmp_path / "twin"), atol=0)
    assert real["classes"] == simulated["classes"]


@pytest.mark.exhaustive
def test_secure_sums_give_the_plain_scores_and_a_budget_still_learns(study, tmp_path):
    plain = run(study, tmp_path / "plain")
    secure = run(study, tmp_path / "secure", {"privacy.secure": True})
    for key in ("accuracy", "balanced_accuracy", "auroc", "auprc"):
        assert secure[key] == pytest.approx(plain[key], abs=0.005), key
    assert [c["samples"] for c in secure["classes"]] == [c["samples"] for c in plain["classes"]]
    declared = {"data.classes": ["edema", "mass", "nodule"], "data.task": "multi-label"}
    declared |= {"model.mean": [0.5], "model.std": [0.5]}
    with seeded_noise(0, strength=1):
        private = run(
            study, tmp_path / "private", declared | {"privacy.epsilon": 50.0, "rounds": 6}
        )
    assert private["auroc"] > 0.65
    assert {one["samples"] for one in private["classes"]} == {None}


@pytest.mark.parametrize("method", methods_for("multi-label"))
@pytest.mark.sampled
def test_each_method_that_is_offered_learns(study, tmp_path, method):
    changes = {"method": method, "partition.scheme": "iid", "partition.clients": 3}
    changes |= {"data.source": str(study[0] / SITES[0]), "train.lr": 0.1, "train.epochs": 2}
    summary = run(study, tmp_path, changes)
    losses = [json.loads(line)["train_loss"] for line in (tmp_path / "metrics.jsonl").open()]
    assert losses[-1] < losses[0]
    assert summary["personal"]["tested"] == 40


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "fedavg+ccvr"},
        {"method": "fedloge"},
        {"model.head": "lda"},
        {"evaluate.calibrate": True},
    ],
)
def test_what_assumes_one_label_is_refused_before_training(study, tmp_path, changes):
    with pytest.raises(InputError, match="have several labels"):
        run(study, tmp_path / "run", changes)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_compare_ranks_by_auroc(study, tmp_path):
    api.compare(None, settings(study), methods=["fedavg", "fedprox"], out=tmp_path, engine="inline")
    assert json.loads((tmp_path / "comparison.json").read_text())["score"] == "auroc"


def test_the_intervals_of_the_means_cover_the_truth():
    def scores(count, rng):
        labels = rng.random((count, 3)) < [0.3, 0.2, 0.1]
        logits = 1.5 * labels - 1 + rng.normal(size=(count, 1)) + rng.normal(size=labels.shape)
        outputs = Outputs(logits, np.uint8(labels), np.arange(count), Decision(multi_label=True))
        return ClassScoring(FINDINGS, multi_label=True).assess_here(outputs).table[-1, :3]

    rng = np.random.default_rng(0)
    truth, tables = scores(100_000, rng)[:, 0], np.array([scores(400, rng) for _ in range(150)])
    covered = ((tables[..., 1] <= truth) & (truth <= tables[..., 2])).mean(0)
    assert covered == pytest.approx([0.95] * 3, abs=0.045)
