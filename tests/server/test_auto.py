"""The rules of `method = "auto"`: it runs what a user could have named, and says why."""

import tomllib

import pytest
from helpers import QUICK, assert_same, interrupted, quick_run, weights, write_class_folders

from fedmeadow import api

AUTO = {"method": "auto", "auto.held-out": 0.0}
SMALL_COHORTS = {"partition.clients": 20, "partition.alpha": 0.1, "train.fraction": 0.2}


def stored(folder):
    return tomllib.loads((folder / "config.toml").read_text())


def run(out, changes, **keywords):
    settings = {key: value for key, value in QUICK.items() if key != "train.lr"} | changes
    return api.run(None, settings, out=out, engine="inline", **keywords)


@pytest.mark.parametrize(
    ("changes", "method"),
    [
        ({"partition.scheme": "iid"}, "fedavg"),
        ({"partition.alpha": 0.1}, "ccvr+prior"),
        ({"partition.scheme": "iid", "partition.imbalance": 20}, "ccvr"),
        (
            {"partition.scheme": "iid", "model.name": "convnet", "model.widths": [1, 0.5]},
            "heterofl",
        ),
    ],
)
@pytest.mark.sampled
def test_it_follows_the_federation_and_stores_the_choice(tmp_path, changes, method):
    summary = quick_run(tmp_path / "auto", changes | AUTO | {"rounds": 1})
    assert (summary["method"], summary["caveats"]) == (method, [])
    assert f"auto chose {method}." in summary["notes"]
    quick_run(tmp_path / "named", changes | {"method": method, "rounds": 1})
    assert stored(tmp_path / "auto") == stored(tmp_path / "named")
    assert_same(weights(tmp_path / "auto"), weights(tmp_path / "named"))


def test_clients_of_different_sources_count_as_domains(tmp_path):
    sources = [write_class_folders(tmp_path / name, {"a": 20, "b": 20}) for name in "xy"]
    changes = {"data.source": sources, "partition.scheme": "domains", "rounds": 1}
    assert quick_run(tmp_path / "run", changes | AUTO)["method"] == "fedpw"


@pytest.mark.exhaustive
def test_it_sets_only_what_the_user_left_open_and_resumes_with_its_choice(tmp_path):
    summary = run(tmp_path / "open", SMALL_COHORTS | AUTO)
    assert any("train.momentum = 0" in note for note in summary["notes"])
    api.run(tmp_path / "open" / "config.toml", out=tmp_path / "again", engine="inline")
    assert_same(weights(tmp_path / "open"), weights(tmp_path / "again"))
    run(tmp_path / "set", SMALL_COHORTS | AUTO | {"train.lr": 0.05})
    trains = [stored(tmp_path / name)["train"] for name in ("open", "set")]
    assert [(one["lr"], one["momentum"]) for one in trains] == [(0.1, 0), (0.05, 0.9)]

    changes = SMALL_COHORTS | AUTO | {"auto.open": ["train.lr", "train.momentum"]}
    resumed = quick_run(interrupted(tmp_path / "resumed", changes, 1), changes, resume=True)
    assert resumed["notes"] == summary["notes"]
    assert_same(weights(tmp_path / "resumed"), weights(tmp_path / "open"))


def test_it_keeps_a_wish_for_privacy_whichever_head_it_chooses(tmp_path):
    quick_run(tmp_path, AUTO | {"partition.alpha": 0.1, "lda.min-count": 3, "rounds": 1})
    assert stored(tmp_path)["ccvr"]["min-count"] == 3


def test_it_is_a_row_of_a_comparison_that_can_go_on(tmp_path):
    proxy = write_class_folders(tmp_path / "proxy", {"any": 9})  # which its choice does not read
    changes, keywords = QUICK | {"rounds": 1, "distill.proxy": proxy}, {"engine": "inline"}
    for methods in (["auto"], ["auto", "fedavg"], ["fedavg"]):
        rows = api.compare(None, changes, methods=methods, out=tmp_path / "runs", **keywords)
        assert {row["failed"] for row in rows} == {0}
    assert [(row["method"], row["seeds"]) for row in rows] == [("fedavg", 1), ("auto", 1)]


def test_it_stands_alone(tmp_path):
    with pytest.raises(api.InputError, match="'auto' chooses all methods itself"):
        quick_run(tmp_path, {"method": "auto+prior"})
