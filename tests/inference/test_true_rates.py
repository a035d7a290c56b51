"""A balanced head finds the rare class, and yet its probabilities are those of the real mix."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import quick_run
from rare_data import read_rows, write_rare_finding
from row_files import SITES, run, write_csv
from scipy.special import expit, softmax
from sklearn import metrics

from fedmeadow import api
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.classification.single_label import evident_positive


def screening(count, seed, intercept=-4.0):
    """Return rows of which about 5 % are positive, and each row's true probability."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, 4))
    risks = expit(values @ [1.2, -0.8, 0.6, 0] + intercept)
    labels = rng.random(count) < risks
    rows = [
        {f"x{column}": f"{value:.3f}" for column, value in enumerate(row)}
        | {"label": int(label), "site": SITES[number % 3]}
        for number, (row, label) in enumerate(zip(values, labels, strict=True))
    ]
    return rows, risks


@pytest.fixture(scope="module")
def screened(tmp_path_factory):
    root = tmp_path_factory.mktemp("screening")
    source = write_csv(root / "train.csv", screening(3000, seed=0)[0])
    summary = run(source, root / "run", {"rounds": 4, "evaluate.every": 0})
    rows, risks = screening(2000, seed=1)
    return root / "run", summary, write_csv(root / "new.csv", rows), risks


def predicted(folder, source):
    rows = list(api.predict(folder, [source], probabilities=True))
    return [row["label"] for row in rows], np.array([row["p_1"] for row in rows])


def test_default_probabilities_fit_the_rate_and_the_answers_stay_balanced(screened):
    folder, _, new, risks = screened
    answers, chances = predicted(folder, new)
    labels = np.array([int(row["label"]) for row in read_rows(new)])
    assert chances.mean() == pytest.approx(risks.mean(), abs=0.015)
    assert metrics.brier_score_loss(labels, chances) < labels.var()
    assert metrics.balanced_accuracy_score(labels, list(map(int, answers))) > 0.75


def test_predict_evaluate_and_the_summary_agree(screened):
    folder, summary, new, _ = screened
    _, chances = predicted(folder, new)
    labels = [int(row["label"]) for row in read_rows(new)]
    scores = api.evaluate(folder, new)
    assert scores["brier"] == pytest.approx(metrics.brier_score_loss(labels, chances))
    assert scores["classes"][1]["mean_probability"] == pytest.approx(chances.mean())
    named = api.evaluate(folder, new, {"evaluate.positive": "0"})
    assert named["brier"] == pytest.approx(scores["brier"])
    assert summary["ece"] < 0.03
    low, high = summary["intervals"]["brier"]
    assert low < scores["brier"] < high


@pytest.mark.parametrize("changes", [{}, {"evaluate.sensitivity": 0.8}])
def test_onnx_and_a_loaded_model_give_the_same_probabilities_and_answers(tmp_path, changes):
    source = write_rare_finding(tmp_path / "data", patients=120)
    settings = {"data.source": source, "partition.scheme": "column", "data.validation": 0.3}
    settings |= {"method": "lda", "rounds": 0, "evaluate.positive": "cancer"}
    summary = quick_run(tmp_path / "run", settings | changes)
    model = api.load_model(tmp_path / "run", factory="helpers:mlp")
    images = torch.randint(
        60, 150, (200, 8, 8, 1), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    logits = model(images).detach()
    counts = [one["samples"] for one in summary["classes"]]
    by_bayes = softmax(logits.numpy() + np.log(counts), 1)
    np.testing.assert_allclose(model.probabilities(logits), by_bayes, atol=1e-5)

    api.export(model, to=tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported, probabilities, *label = session.run(None, {"images": images.numpy()})
    np.testing.assert_allclose(probabilities, by_bayes, atol=1e-4)
    answers = model.decision.answers(logits.numpy())
    assert 0 < answers.mean() < 1
    if changes:
        np.testing.assert_array_equal(label[0], answers)
        np.testing.assert_array_equal(answers == 0, by_bayes[:, 0] >= summary["threshold"])
    else:
        np.testing.assert_array_equal(exported.argmax(1), answers)


@pytest.mark.parametrize(
    ("changes", "balanced"),
    [
        ({"method": "fedavg"}, False),
        ({"method": "class-weights"}, True),
        ({"method": "fedavg", "model.head": "lda", "rounds": 0}, True),
        ({"method": "lda", "evaluate.calibrate": True, "data.validation": 0.2}, False),
        ({"method": "lda", "lda.min-count": 10_000}, False),  # it fits no head
    ],
)
def test_only_a_balanced_head_is_shifted(tmp_path, changes, balanced):
    summary = quick_run(tmp_path, {"rounds": 1, "partition.imbalance": 10} | changes)
    model = api.load_model(tmp_path, factory="helpers:mlp")
    assert summary["balanced"] == bool(model.decision.shifts) == balanced


def test_under_a_budget_the_shifts_come_from_the_noisy_counts(tmp_path):
    changes = {"method": "lda", "rounds": 0, "partition.scheme": "iid", "partition.imbalance": 5}
    exact = quick_run(tmp_path / "exact", changes)
    private = quick_run(tmp_path / "private", changes | {"privacy.epsilon": 50.0})
    counts = np.array([one["samples"] for one in exact["classes"]])
    shifts = api.load_model(tmp_path / "private", factory="helpers:mlp").decision.shifts
    assert private["caveats"] == []
    assert 0 < np.abs(softmax(shifts) - counts / counts.sum()).max() < 0.03


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        (("0", "1"), "1"),
        (("0.0", "1.0"), "1.0"),
        (("-1", "1"), "1"),
        (("No", "YES"), "YES"),
        (("TRUE", "false"), "TRUE"),
        (("negative", "positive"), "positive"),
        (("fraud", "not fraud"), "fraud"),
        (("non-smoker", "smoker"), "smoker"),
        (("melanoma", "other"), "melanoma"),
        (("1", "2"), None),
        (("f", "m"), None),
        (("dead", "independent"), None),
        (("0", "1", "2"), None),
    ],
)
def test_the_positive_class_is_the_one_that_says_yes(classes, positive):
    found = evident_positive(classes)
    assert (None if found is None else classes[found]) == positive


def test_sensitivity_is_that_of_the_ill_even_where_they_are_the_majority(tmp_path):
    source = write_csv(tmp_path / "rows.csv", screening(300, seed=0, intercept=0.6)[0])
    summary = run(source, tmp_path / "run", {"rounds": 0})
    healthy, ill = summary["classes"]
    assert healthy["samples"] < ill["samples"]
    assert (summary["positive"], summary["sensitivity"]) == ("1", ill["found"] / ill["tested"])

    api.compare(
        tmp_path / "run" / "config.toml", methods=["lda"], out=tmp_path / "all", engine="inline"
    )
    verdict = json.loads((tmp_path / "all" / "comparison.json").read_text())
    for text in (" ".join(verdict["conclusion"]), (tmp_path / "all/comparison.md").read_text()):
        assert "are for the class 1" in text


def test_a_threshold_asks_for_its_class_where_the_names_do_not_show_it(tmp_path):
    rows = [row | {"label": row["label"] + 1} for row in screening(300, 0, intercept=0)[0]]
    source = write_csv(tmp_path / "rows.csv", rows)
    changes = {"rounds": 0, "data.validation": 0.3, "evaluate.sensitivity": 0.9}
    with pytest.raises(InputError, match=r"evaluate\.positive: one of 1, 2"):
        run(source, tmp_path / "asked", changes)
    summary = run(source, tmp_path / "named", changes | {"evaluate.positive": "2"})
    assert summary["validation"]["classes"][1]["sensitivity"] >= 0.9


def test_an_adapted_model_keeps_its_rates_and_finds_the_rare_class(screened, tmp_path):
    folder, _, new, risks = screened
    late = write_csv(tmp_path / "late.csv", screening(200, seed=2)[0])
    api.adapt(folder, late, to=tmp_path / "own.safetensors")
    answers, chances = predicted(tmp_path / "own.safetensors", new)
    labels = [int(row["label"]) for row in read_rows(new)]
    assert chances.mean() == pytest.approx(risks.mean(), abs=0.025)
    assert metrics.balanced_accuracy_score(labels, list(map(int, answers))) > 0.72


def test_the_positive_class_can_be_named_when_a_run_is_extended(tmp_path):
    source = write_csv(tmp_path / "rows.csv", screening(300, seed=0, intercept=0.0)[0])
    assert run(source, tmp_path / "run", {"rounds": 1})["positive"] == "1"
    changes = {"rounds": 2, "evaluate.positive": "0"}
    assert run(source, tmp_path / "run", changes, resume=True)["positive"] == "0"
