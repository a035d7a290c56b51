"""`evaluate.personal-every`."""

import csv

import pytest
from helpers import QUICK, assert_same, metrics, quick_run, weights

from fedmeadow import api

SMALL = {"data.limit": 200, "partition.clients": 2, "rounds": 2}


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["fedrep", "ditto", "fedloge", "heterofl"])
def test_a_round_has_the_score_of_a_run_that_ends_there_and_changes_nothing(tmp_path, method):
    settings = SMALL | {"method": method}
    if method == "heterofl":
        settings |= {"model.name": "cnn", "data.image-size": 16, "model.widths": [1.0, 0.5]}
    watched = quick_run(tmp_path / "watched", settings | {"evaluate.personal-every": 1})
    short = quick_run(tmp_path / "short", settings | {"rounds": 1})
    first = short["personal_accuracy"]
    plain = quick_run(tmp_path / "short", settings, resume=True)
    curve = [line["personal_accuracy"] for line in metrics(tmp_path / "watched")]
    assert curve == [first, plain["personal_accuracy"]]
    assert_same(weights(tmp_path / "watched"), weights(tmp_path / "short"))
    assert watched["personal_accuracy"] == plain["personal_accuracy"]
    assert watched["cost"]["bytes_up"] == pytest.approx(plain["cost"]["bytes_up"], rel=0.01)


def test_it_opens_no_sealed_test_set(tmp_path):
    with pytest.raises(api.InputError, match=r"without evaluate\.sealed"):
        quick_run(tmp_path, SMALL | {"evaluate.personal-every": 1, "evaluate.sealed": True})


def test_a_comparison_tunes_and_draws_a_method_by_its_personal_models(tmp_path):
    tune = {"train.lr": [1e-6, 0.1]}
    [row] = api.compare(
        None, QUICK | SMALL, methods=["local"], tune=tune, out=tmp_path, engine="inline"
    )
    assert row["train.lr"] == 0.1
    points = csv.DictReader((tmp_path / "curves.csv").read_text().splitlines())
    curve = [float(point["personal_accuracy"]) for point in points]
    assert curve[1:] == [row["personal_mean"]] * 2
    assert (tmp_path / "figures" / "personal.svg").exists()
