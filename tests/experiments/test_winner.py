"""Which row a comparison recommends."""

import json

import pytest
from helpers import QUICK
from rare_data import read_rows, study, write_rare_finding

from fedmeadow import api
from fedmeadow.analysis.ranking import Contender, judge
from fedmeadow.common.tasks.summary import Summary


def row(method, scores, width=0.02, found=0.7, varied=None, validated=None):
    def described(score):
        classes = [
            {"name": "cancer", "tested": 100, "samples": 100, "accuracy": found},
            {"name": "mole", "tested": 900, "samples": 900, "accuracy": 0.9},
        ]
        classes = [entry | {"sensitivity": entry["accuracy"]} for entry in classes]
        keys = ("accuracy", "balanced_accuracy", "auroc")
        intervals = dict.fromkeys(keys, (score - width, score + width))
        counts = {"classes": classes, "tested": 1000, "positive": "cancer"}
        return dict.fromkeys(keys, score) | counts | {"intervals": intervals}

    def summary(test, validation):
        return Summary(
            status="completed",
            method=method,
            rounds=1,
            validation=validation and described(validation),
            validation_accuracy=validation,
            **described(test),
        )

    summaries = list(map(summary, scores, validated or [None] * len(scores)))
    return Contender(method, method, varied or {}, summaries)


@pytest.mark.parametrize(
    ("first", "winner"),
    [
        (row("a", [0.80, 0.81, 0.79]), "a"),
        (row("a", [0.80]), None),
        (row("a", [0.95, 0.65, 0.80]), None),
        (row("a", [0.80, 0.81, 0.79], width=0.15), None),
        (row("a", [0.80, 0.81, 0.79], found=0), None),
        (row("a", [0.80, 0.81, 0.79], varied={"partition.alpha": 100}), None),
        (row("a", [0.80, 0.81, 0.79], varied={"train.lr": 0.1}), "a"),
        (row("a", [0.80, 0.81, 0.79], varied={"data.resize": "pad"}), "a"),
    ],
)
def test_a_winner_is_beyond_both_noises_in_one_setting_and_finds_the_class(first, winner):
    verdict = judge([first, row("b", [0.70, 0.71, 0.69])], "single-label", "auroc")
    assert verdict["winner"] == winner


def test_a_method_does_not_compete_with_itself():
    good, poor = [0.80, 0.81, 0.79], [0.60, 0.61, 0.59]
    rows = [
        row(method, scores, varied={"train.lr": rate}, validated=scores)
        for method, scores in (("a", good), ("b", poor))
        for rate in (0.01, 0.1)
    ]
    assert judge(rows, "single-label", "auroc")["winner"] == "a"
    # Beside tuned keys, a varied one is a setting, and test data ranks each.
    tuned = judge(rows, "single-label", "auroc", tuned=True)
    assert (tuned["split"], [each["winner"] for each in tuned["settings"]]) == ("test", ["a", "a"])


def test_validation_data_decides_where_there_is_any():
    high, low = [0.80, 0.81, 0.79], [0.70, 0.71, 0.69]
    rows = [row("a", high, validated=low), row("b", low, validated=high)]
    verdict = judge(rows, "single-label", None)
    assert (verdict["winner"], verdict["split"]) == ("b", "validation")


@pytest.mark.exhaustive
def test_no_command_recommends_the_model_that_finds_nothing(tmp_path):
    settings = QUICK | study(write_rare_finding(tmp_path / "data", 600)) | {"rounds": 1}
    keywords = {"methods": ["fedavg", "lda", "local"], "seeds": 3, "engine": "inline"}
    blind, refitted, _ = api.compare(None, settings, out=tmp_path / "all", **keywords)
    assert blind["accuracy_mean"] > refitted["accuracy_mean"]
    verdict = json.loads((tmp_path / "all" / "comparison.json").read_text())
    assert (verdict["score"], verdict["winner"]) == ("balanced_accuracy", "lda")
    assert "fedavg finds no cancer" in " ".join(verdict["conclusion"])
    assert len(read_rows(tmp_path / "all" / "seeds.csv")) == 9
    assert "n/a" not in (tmp_path / "all" / "report.html").read_text().partition("By class")[2]

    diagnosis = api.diagnose(None, settings, out=tmp_path / "diagnosis", engine="inline")
    assert "ccvr" in diagnosis["recommended"]
    assert (diagnosis["probe"]["score"], diagnosis["probe"]["baseline"]) == (verdict["score"], 0.5)
