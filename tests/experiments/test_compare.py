import csv
import json
from statistics import fmean, stdev

import pytest
from helpers import QUICK, as_flags, quick_run, stop_after, write_class_folders
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.analysis.table_files import write_csv
from fedmeadow.cli.main import app
from fedmeadow.common.config.file import parse_variations
from fedmeadow.common.errors import InputError

FEW = {"data.limit": 200}


def compare(out, methods, changes=None, **keywords):
    """The table, and how many rounds were trained for it."""
    events = []
    keywords = {"report": events.append, "engine": "inline"} | keywords
    table = api.compare(None, QUICK | FEW | (changes or {}), methods=methods, out=out, **keywords)
    return table, sum(event["event"] == "round" for event in events)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_command_prints_and_writes_mean_and_spread_on_identical_partitions(tmp_path):
    arguments = ["compare", "--methods", "fedavg,fedprox", "--seeds", "2", "--engine", "inline"]
    arguments += ["--vary", "fedprox.mu=0.1,1", "--out", str(tmp_path), *as_flags(QUICK)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    rows = list(csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines()))
    assert [(row["method"], row["fedprox.mu"], row["seeds"]) for row in rows] == [
        ("fedavg", "", "2"),
        ("fedprox", "0.1", "2"),
        ("fedprox", "1", "2"),
    ]
    scores = [summary(tmp_path / "fedprox,fedprox.mu=1" / f"seed-{s}")["accuracy"] for s in (0, 1)]
    assert float(rows[2]["accuracy_mean"]) == fmean(scores)
    assert f"{100 * fmean(scores):.1f} ± {100 * stdev(scores):.1f}" in result.stdout.splitlines()[3]
    sizes = [
        {
            tuple(c["samples"] for c in summary(run)["clients"])
            for run in tmp_path.glob(f"*/seed-{s}")
        }
        for s in (0, 1)
    ]
    assert len(sizes[0]) == len(sizes[1]) == 1
    assert sizes[0] != sizes[1]


def test_methods_that_differ_in_their_finish_share_training_and_lose_nothing(tmp_path):
    methods = ["fedloge+ccvr", "fedloge+prior", "fedavg", "lda"]
    changes = {"train.precision": "auto", "data.validation": 0.15}
    _, rounds = compare(tmp_path / "all", methods, changes, vary={"fedloge.la-fr": [True, False]})
    assert rounds == 2 * 3
    alone = tmp_path / "alone"
    summary = quick_run(alone, FEW | changes | {"method": "fedloge+ccvr", "fedloge.la-fr": False})
    shared = tmp_path / "all" / "fedloge+ccvr,fedloge.la-fr=false" / "seed-0"
    assert json.loads((shared / "summary.json").read_text()) == summary
    models = [alone / "model.safetensors", *alone.glob("clients/*/*.safetensors")]
    for file in [*models, alone / "config.toml"]:
        assert (shared / file.relative_to(alone)).read_bytes() == file.read_bytes(), file


def test_a_training_option_is_not_shared(tmp_path):
    assert compare(tmp_path, ["fedloge"], vary={"fedloge.norm": [1, 2]})[1] == 2 * 3


def test_an_automatic_choice_does_not_borrow_another_rows(tmp_path):
    changes = {"model.name": "convnet", "data.limit": 20}
    assert compare(tmp_path, ["fedavg"], changes, vary={"data.image-size": [8, 0, 32]})[1] == 2 * 3
    assert api.load_model(tmp_path / "fedavg,data.image-size=0/seed-0").spec.image_size == 32


def test_one_table_never_mixes_two_versions_of_the_data(tmp_path):
    changes = {"data.source": write_class_folders(tmp_path / "data", {"a": 9, "b": 9})}
    compare(tmp_path / "out", ["fedavg"], changes)
    (tmp_path / "data" / "a" / "0.png").unlink()
    with pytest.raises(InputError, match="has changed"):
        compare(tmp_path / "out", ["fedavg", "fedprox"], changes)
    assert compare(tmp_path / "out", ["lda"], changes)[1] == 3


def test_it_picks_up_where_it_stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        compare(tmp_path / "a", ["fedavg", "moon"], report=stop_after(2))
    table, rounds = compare(tmp_path / "a", ["fedavg", "moon"])
    assert (table, rounds) == (compare(tmp_path / "b", ["fedavg", "moon"])[0], 1 + 3)
    assert compare(tmp_path / "a", ["fedavg", "moon"]) == (table, 0)
    assert compare(tmp_path / "a", ["moon", "moon+lda"], seeds=2)[1] == 3
    with pytest.raises(InputError, match=r"train\.lr was"):
        compare(tmp_path / "a", ["fedavg"], {"train.lr": 0.5})


def test_a_failed_run_is_counted_and_the_others_go_on(tmp_path):
    arguments = ["compare", "--methods", "fedavg", "--vary", "train.lr=1e30,0.1"]
    arguments += ["--engine", "inline", "--out", str(tmp_path), *as_flags(QUICK)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    rows = list(csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines()))
    assert [(row["seeds"], row["failed"]) for row in rows] == [("0", "1"), ("1", "0")]
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("methods", "vary", "message"),
    [
        (["fedavg", "fedlog"], {}, "Did you mean 'fedloge'"),
        (["fedavg"], {"train.lr": [0.1, -1]}, r"train\.lr = -1"),
        (["fedavg"], {"fedprox.mu": [0.1, 1]}, "None of these methods reads"),
        (["fedavg"], {"distill.lr": [0.1, 1]}, "None of these methods reads"),
        (["fedavg"], {"seed": [1, 2]}, "--seeds"),
        (["fedavg"], {"partition.clients": [4, 5000]}, "cannot be met"),
        ([], {}, "0 runs"),
    ],
)
def test_every_run_is_checked_before_the_first_starts(tmp_path, methods, vary, message):
    with pytest.raises(InputError, match=message):
        compare(tmp_path, methods, vary=vary)
    assert list(tmp_path.iterdir()) == []


def test_varied_values_may_be_lists_and_quoted_text():
    parsed = parse_variations(["train.milestones=[1,2], [3]", "data.source='a,b',c", "x=true,0.5"])
    assert parsed == {
        "train.milestones": [[1, 2], [3]],
        "data.source": ["a,b", "c"],
        "x": [True, 0.5],
    }


def test_text_stays_text_in_the_csv(tmp_path):
    write_csv(tmp_path / "t.csv", [{"data.source": '=HYPERLINK("x"),y', "score": -0.5}])
    [row] = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert row == {"data.source": '\'=HYPERLINK("x"),y', "score": "-0.5"}
