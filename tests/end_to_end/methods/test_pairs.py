"""Every pair of methods trains, resumes and releases a model, or is refused with a reason."""

import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASS_METHODS, QUICK, assert_same, interrupted, quick_run, write_class_folders

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.strategies.contract.composition import conflict
from fedmeadow.strategies.contract.part import overrides
from fedmeadow.strategies.contract.roles import Instrument, SubModelPolicy
from fedmeadow.strategies.experiment import make_experiment
from fedmeadow.strategies.registry import METHODS, make_part, method_table

PARTS = {name: make_part(name, {}) for name in METHODS}
PAIRS = list(combinations(CLASS_METHODS, 2))
ALLOWED = [(a, b) for a, b in PAIRS if not conflict(PARTS[a], PARTS[b])]
HOOKS = ("train", "payload", "refine", "finish")
TINY = {
    "model.name": "convnet",
    "rounds": 2,
    "data.limit": 60,
    "train.fraction": 0.75,
    "fedrep.head-epochs": 1,
    "fedbabu.epochs": 1,
    "ccvr.epochs": 1,
    "alignment.snapshots": 2,
}


def places(name):
    """What a method fills: its slots, and the hooks that many may share."""
    part = PARTS[name]
    state = {flag for flag in ("keeps_state", "needs_cohort") if getattr(part, flag)}
    if isinstance(part, Instrument):
        state.add("measure")
    return {slot.name for slot in part.slots} | {h for h in HOOKS if overrides(part, h)} | state


def covering_pairs():
    """Greedily, few pairs of methods that between them fill every pair of places."""
    filled = {(a, b): {frozenset((x, y)) for x in places(a) for y in places(b)} for a, b in ALLOWED}
    wanted, chosen = set().union(*filled.values()), []
    while wanted:
        chosen.append(max(filled, key=lambda pair: len(filled[pair] & wanted)))
        wanted -= filled[chosen[-1]]
    return chosen


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory):
    proxy = write_class_folders(tmp_path_factory.mktemp("proxy"), {"any": 8})

    def settings(names):
        assigned = any(isinstance(PARTS[name], SubModelPolicy) for name in names)
        widths = [0.5, 0.25] if assigned else [1.0]
        return TINY | {"method": "+".join(names), "model.widths": widths, "distill.proxy": proxy}

    return settings


def test_every_pair_is_valid_or_refused_by_name_in_either_order(settings_of):
    for names in PAIRS + [pair[::-1] for pair in PAIRS]:
        tables = read_tables(None, QUICK | settings_of(names))
        if names in ALLOWED or names[::-1] in ALLOWED:
            assert make_experiment(tables).method == "+".join(names)
        else:
            reason = "'{}' and '{}' cannot be combined: \\w+".format(*names)
            with pytest.raises(api.InputError, match=reason):
                make_experiment(tables)


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(pair, marks=() if pair in covering else pytest.mark.exhaustive)
        for covering in [covering_pairs()]
        for pair in ALLOWED
    ],
    ids="+".join,
)
@pytest.mark.sampled
def test_a_pair_trains_resumes_to_the_same_weights_and_releases_a_model(
    tmp_path, settings_of, names
):
    check_resumes(tmp_path, settings_of(names))


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("fedloge+heterofl", {"fedloge.global-head": False}),
        ("fedetf+fedrolex", {"fedetf.loss": "dr"}),
        ("scaffold+heterofl", {"model.name": ["convnet", "resnet10"], "model.widths": [0.125]}),
        ("fedrolex+fedloge", {"fedloge.local-heads": False}),
        ("fedpw+afl", {"fedpw.aw": False}),
        ("ditto+heterofl", {"model.name": "cnn", "data.image-size": 16}),
    ],
)
@pytest.mark.sampled
def test_so_do_pairs_whose_options_or_models_change_what_they_fill(
    tmp_path, settings_of, method, changes
):
    check_resumes(tmp_path, settings_of(method.split("+")) | changes)


def check_resumes(tmp_path, settings):
    unbroken = quick_run(tmp_path / "unbroken", settings)
    resumed = interrupted(tmp_path / "resumed", settings, 1)
    assert quick_run(resumed, settings, resume=True) == unbroken
    assert unbroken["personal_accuracy"] is not None
    assert not [note for note in unbroken["notes"] if "clients answered" in note]
    assert '"failed": 0' in (resumed / "metrics.jsonl").read_text().splitlines()[-1]
    with warnings.catch_warnings(action="ignore"):  # some have no global head
        for file in [resumed / "model.safetensors", *resumed.glob("clients/*/personal.*")]:
            model, twin = map(
                api.load_model, (file, tmp_path / "unbroken" / file.relative_to(resumed))
            )
            assert_same(model.arrays(), twin.arrays())
            assert all(np.isfinite(w.detach().numpy()).all() for w in model.parameters())


@pytest.mark.parametrize(
    "method",
    [
        "fedloge+fedpw+ccvr",
        "fedprox+fedavgm+ccvr",
        "moon+lda+prior",
        "heterofl+fedpw+ccvr",
        "fedrolex+fedfd+ccvr",
    ],
)
@pytest.mark.sampled
def test_a_longer_combination_learns(tmp_path, settings_of, method):
    """A finish gains even on random features, so the trained model must be good too."""
    longer = {"rounds": 10, "data.limit": 400, "train.fraction": 1.0, "train.batch-size": 20}
    settings = settings_of(method.split("+")) | longer | {"ccvr.epochs": 10}
    settings["model.widths"] = [1.0, 0.5][: len(settings["model.widths"])]
    summary = quick_run(tmp_path, settings)
    assert summary["stages"]["trained"] > 0.5
    assert summary["accuracy"] > 0.8


def test_the_manual_holds_the_table_that_the_command_prints():
    assert method_table() in (Path(__file__).parents[3] / "docs/reference/methods.md").read_text()
