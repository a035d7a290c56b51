"""`--tune`, and the ways to divide its runs. However they are divided, the table is the same."""

import csv
import json
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import psutil
import pytest
from helpers import QUICK, as_flags, mlp, stop_after
from machines import wait_until

from fedmeadow import api
from fedmeadow.common.errors import InputError
from fedmeadow.experiments.comparison.design import Design
from fedmeadow.experiments.comparison.planning import Plan
from fedmeadow.experiments.comparison.shards import Claims, Shard
from fedmeadow.launch.lanes import share_out
from fedmeadow.methods import Part
from fedmeadow.server.store.provenance import code_digests

SMALL = QUICK | {"rounds": 1, "data.limit": 200, "partition.clients": 2}
METHODS = ["fedavg", "lda"]
TUNE = {"train.lr": [1e-5, 0.2, 1e30]}
SAME_EACH_TIME = ("comparison.csv", "comparison.json", "comparison.tex", "tuning.tex", "seeds.csv")


class Mine(Part):
    name = "mine"


class Heir(Mine):
    pass


def sized(width, **_):
    return width


def hiding(width):
    """A factory whose setting shows in nothing that names it."""
    holder = Mine()
    holder.width = width
    return lambda **_: holder.width


def compare(out, methods=METHODS, changes=None, **keywords):
    """The table, and the events on the way to it."""
    events = []
    keywords = {"tune": TUNE, "target": 0.3, "report": events.append, "engine": "inline"} | keywords
    table = api.compare(None, SMALL | (changes or {}), methods=methods, out=out, **keywords)
    return table, events


def started(events):
    return Counter(event["out"] for event in events if event["event"] == "start")


def assert_same_table(folder, other):
    for name in SAME_EACH_TIME:
        assert (folder / name).read_text() == (other / name).read_text(), name


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return out, *compare(out)


def test_trials_choose_on_validation_data_and_never_see_the_test_set(whole):
    out, table, _ = whole
    scores = {}
    for rate in TUNE["train.lr"][:2]:
        [trial] = (out / "tuning" / f"fedavg,train.lr={rate}").glob("seed-*")
        summary = json.loads((trial / "summary.json").read_text())
        assert (summary["accuracy"], summary["personal_accuracy"], summary["tested"]) == (
            None,
            None,
            0,
        )
        assert trial.name != "seed-0"
        scores[rate] = summary["validation"]
    verdict = json.loads((out / "comparison.json").read_text())
    key = verdict["tuned"][0]["score"]
    assert table[0]["train.lr"] == max(scores, key=lambda rate: scores[rate][key]) == 0.2
    reported = out / "fedavg,train.lr=0.2" / "seed-0"
    assert tomllib.loads((reported / "config.toml").read_text())["data"]["validation"] == 0
    summary = json.loads((reported / "summary.json").read_text())
    assert table[0]["accuracy_mean"] == summary["accuracy"]
    assert table[0]["bytes_up_mean"] == summary["cost"]["bytes_up"]
    assert ([row["method"] for row in table], verdict["split"]) == (METHODS, "test")


def test_a_diverged_trial_loses_and_fails_nothing(whole):
    out, table, events = whole
    trials = list(csv.DictReader((out / "tuning.csv").read_text().splitlines()))
    assert [bool(trial["failure"]) for trial in trials] == [False, False, True] * 2
    assert [row["failed"] for row in table] == [0, 0]
    assert not any(event.get("failure") for event in events)


def test_the_finish_is_the_last_point_of_the_curve(whole):
    out, table, _ = whole
    *_, last = csv.DictReader((out / "curves.csv").read_text().splitlines())
    assert (last["row"], last["round"], last["phase"]) == ("lda", "2", "finish")
    assert float(last["accuracy"]) == table[1]["accuracy_mean"]


def test_shards_one_after_the_other_run_nothing_twice_and_give_the_same_table(whole, tmp_path):
    first, early = compare(tmp_path, shard="2/2")
    assert first == []
    assert not (tmp_path / "comparison.csv").exists()
    second, late = compare(tmp_path, shard="1/2")
    assert second == whole[1]
    assert_same_table(tmp_path, whole[0])
    assert set(started(early + late).values()) == {1}
    assert len(started(early + late)) == len(started(whole[2]))


def test_a_narrower_grid_replaces_the_row_and_flags_its_edge(whole, tmp_path):
    out = shutil.copytree(whole[0], tmp_path / "copy")
    table, _ = compare(out, ["fedavg"], tune={"train.lr": [1e-5, 1e30]})
    assert [(row["method"], row["train.lr"]) for row in table] == [
        ("fedavg", 1e-5),
        ("lda", whole[1][1]["train.lr"]),
    ]
    assert (whole[1][0]["at_edge"], table[0]["at_edge"]) == ("", "train.lr")
    assert "1e-05†" in (out / "tuning.md").read_text()
    assert (
        "1e-05 is the lowest of its grid, and the best for fedavg"
        in (out / "comparison.json").read_text()
    )


def test_a_key_that_changes_no_score_is_at_no_edge(tmp_path):
    [row], _ = compare(tmp_path, ["lda"], {"rounds": 0}, tune={"train.lr": [0.01, 0.1]})
    assert (row["seeds"], row["at_edge"]) == (1, "")


def test_a_row_fails_if_all_of_its_trials_do(tmp_path):
    [row], events = compare(tmp_path, ["fedavg"], tune={"train.lr": [1e30]})
    assert (row["seeds"], row["failed"], row["train.lr"]) == (0, 1, None)
    assert any(event.get("failure") for event in events)


def test_a_methods_own_key_tunes_only_that_method(tmp_path):
    tune = {"fedprox.mu": [0.1, 1.0], "ccvr.power": [0.5, 1.0, 0.5]}
    methods = ["fedavg", "fedprox", "fedprox+ccvr"]
    design = Design(None, SMALL, methods, 3, {"partition.alpha": [0.1, 1]}, tune, tune_seeds=2)
    rows = Plan(design, tmp_path).rows
    assert [len(row.trials) for row in rows] == [0, 0, 2, 2, 4, 4]
    assert [len(row.planned) for row in rows] == [3, 3, 0, 0, 0, 0]
    trials = [run for row in rows for trial in row.trials for run in trial.planned]
    assert not {run.seed for run in trials} & {0, 1, 2}
    for count in (1, 3, 50):
        shares = [Shard.parse(f"{number}/{count}").share(trials) for number in range(count)]
        assert sorted(run.out for share in shares for run in share) == sorted(r.out for r in trials)
    # A run that only adds a finish goes to the shard that trains its rounds.
    assert {run.experiment.method for run in Shard(1, 8).share(trials)} == set(methods[1:])


def test_a_shard_does_not_wait_for_a_run_that_another_command_holds(tmp_path):
    [row] = Plan(Design(None, SMALL, ["fedavg"]), tmp_path).rows
    with Claims(tmp_path).on_run(row.planned[0], wait=True):
        table, events = compare(tmp_path, ["fedavg"], tune={}, shard="1/1")
    assert (table, started(events)) == ([], {})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tune": {"partition.alpha": [0.1, 1]}}, "changes the problem"),
        ({"tune": {"privacy.epsilon": [1, 8]}}, "changes the problem"),
        ({"tune": {"evaluate.sensitivity": [0.5, 0.9]}}, "changes the problem"),
        ({"methods": [Mine, [Heir, "prior"]]}, "give Heir a name of its own"),
        ({"tune": {"model.name": [hiding(4), hiding(8)]}}, "cannot be told apart"),
        ({"tune": {"fedprox.mu": [0.1, 1]}}, "so tuning it changes nothing"),
        ({"tune": {"evaluate.sealed": [False]}}, "cannot be tuned"),
        ({"tune": {"train.lr": []}}, "no value"),
        ({"tune": {"train.lr": 0.1}}, "takes a list"),
        ({"tune": {"train.lr": [0.1, -1]}}, r"train\.lr = -1"),
        ({"tune": {"train.lr": range(1, 200), "train.epochs": range(1, 200)}}, "1 to 10,000"),
        ({"vary": TUNE}, "both varied and tuned"),
        ({"target": 80, "changes": {"data.task": "single-label"}}, r"written 0\.8"),
        ({"score": "auprc", "changes": {"data.task": "single-label"}}, "every round has"),
        ({"columns": ["secs"]}, "Did you mean 'seconds'"),
        ({"shard": "3/2"}, "I/N"),
        ({"shard": "0/0"}, "I/N"),
        ({"jobs": 0}, "jobs = 0"),
        ({"jobs": 2, "engine": "ray", "ray_address": "127.0.0.1:1"}, "fills a Ray cluster"),
        ({"jobs": 2, "changes": {"model.name": mlp(10, 1)}}, "object of this process"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        compare(tmp_path, **keywords)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.exhaustive
def test_it_takes_the_objects_that_a_run_takes(tmp_path):
    rng = np.random.default_rng(0)
    arrays = rng.integers(256, size=(60, 8, 8), dtype=np.uint8), np.arange(60) % 2
    objects = {"data.source": arrays, "model.name": mlp(2, 1)}
    table, _ = compare(tmp_path, [Mine, [Mine, "prior"]], objects, tune={"train.lr": np.ones(1)})
    assert [(row["method"], row["seeds"]) for row in table] == [("mine", 1), ("mine+prior", 1)]


@pytest.mark.parametrize(
    "make",
    [
        lambda width: partial(sized, width),
        lambda width: lambda: width,
        lambda width: lambda *, size=width: size,
    ],
)
def test_each_varied_factory_has_a_name_of_its_own(make):
    design = Design(None, SMALL, ["fedavg"], vary={"model.name": [make(4), make(8)]})
    with design.named(inline=True) as named:
        assert [resolve_name(name)() for name in named.vary["model.name"]] == [4, 8]


def test_the_code_of_a_partial_is_that_of_its_function(tmp_path):
    design = Design(None, SMALL, ["fedavg"], vary={"model.name": [mlp, partial(mlp)]})
    with design.named(inline=True) as named:
        rows = Plan(named, tmp_path).rows
    whole, wrapped = (list(code_digests(row.experiment).values()) for row in rows)
    assert whole == wrapped != []


def test_varied_data_may_be_objects(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(2, 40, 8, 8), dtype=np.uint8)
    vary = {"data.source": [(each, np.arange(40) % 2) for each in images]}
    table, _ = compare(tmp_path, ["fedavg"], tune={}, vary=vary)
    settings = json.loads((tmp_path / "comparison.json").read_text())["settings"]
    assert [row["seeds"] for row in table] == [1, 1]
    assert len({each["setting"]["data.source"] for each in settings}) == 2


@pytest.mark.parametrize(
    ("jobs", "cores", "cards", "expected"),
    [
        (2, 2, "", [(None, ""), (None, "")]),
        (2, 16, "", [(8, ""), (8, "")]),
        (2, 16, "abcd", [(4, "ac"), (4, "bd")]),
        (3, 16, "ab", [(None, "a"), (None, "b"), (None, "a")]),
    ],
)
def test_jobs_divide_the_cores_and_the_cards(jobs, cores, cards, expected):
    shares = share_out(jobs, "ray", None, cores, list(cards))
    assert [(share.workers, "".join(share.cards)) for share in shares] == expected
    assert all((share.engine == "ray") == bool(share.workers) for share in shares)


@pytest.mark.exhaustive
def test_an_interrupted_comparison_goes_on_to_the_same_table(whole, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        compare(tmp_path, report=stop_after(1))
    compare(tmp_path)
    assert_same_table(tmp_path, whole[0])


def command(out, *more):
    arguments = ["--methods", ",".join(METHODS), "--tune", "train.lr=1e-5,0.2,1e30"]
    arguments += ["--target", "0.3", "--engine", "inline", "--out", out, *as_flags(SMALL), *more]
    program = [Path(sys.executable).with_name("fedmeadow"), "compare"]
    return subprocess.Popen([*program, *arguments], stderr=subprocess.PIPE, text=True)


@pytest.fixture
def _helpers_on_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=":")


@pytest.mark.exhaustive
@pytest.mark.processes
@pytest.mark.usefixtures("_helpers_on_path")
def test_shards_at_the_same_time_run_nothing_twice(whole, tmp_path):
    shards = [command(tmp_path, "--shard", f"{number}/3") for number in range(3)]
    said = "".join(shard.communicate()[1] for shard in shards)
    assert [shard.returncode for shard in shards] == [0, 0, 0], said
    assert said.count("Writing to") == len(started(whole[2]))
    assert_same_table(tmp_path, whole[0])
    assert (tmp_path / "figures" / "learning.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.exhaustive
@pytest.mark.processes
@pytest.mark.usefixtures("_helpers_on_path")
def test_jobs_end_with_a_killed_command_which_then_goes_on_to_the_same_table(whole, tmp_path):
    with command(tmp_path, "--jobs", "2") as killed:
        wait_until(lambda: any(tmp_path.rglob("summary.json")), "a trial", 120)
        lanes = psutil.Process(killed.pid).children()
        killed.kill()
    assert len(lanes) == 2
    assert not psutil.wait_procs(lanes, timeout=30)[1]
    table, events = compare(tmp_path, jobs=2)
    assert table == whole[1]
    assert set(started(events).values()) == {1}
    assert_same_table(tmp_path, whole[0])
