"""The guide's example, installed as a package of its own."""

import re
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import (
    aggregate,
    assert_close,
    assert_same,
    checkpoint,
    interrupted,
    part,
    quick_run,
    weights,
)

from fedmeadow import api
from fedmeadow.methods import Batch, Contribution, Local, Plan, Release, Update
from fedmeadow.strategies.registry import installed_methods, method_table

GUIDE = (Path(__file__).parents[3] / "docs/guides/extending.md").read_text()
CODE, _, REDUCER = re.findall("```python\n(.*?)```", GUIDE, re.S)
[PROJECT] = re.findall("```toml\n(.*?)```", GUIDE, re.S)


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    [(group, entries)] = tomllib.loads(PROJECT)["project"]["entry-points"].items()
    entries |= {"broken": "missing:Part", "misnamed": "my_methods:Smooth", "ccvr": "missing:Part"}
    entries |= {"midhinge": "my_methods:MidHinge"}
    (record := tmp_path / "site" / "my_methods-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my-methods\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))
    (record.parent / "my_methods.py").write_text(CODE + REDUCER)
    monkeypatch.syspath_prepend(record.parent)
    installed_methods.cache_clear()
    yield
    installed_methods.cache_clear()
    sys.modules.pop("my_methods", None)


def test_it_is_short_and_combines_and_resumes(tmp_path):
    assert len(CODE.splitlines()) < 40
    changes = {"method": "smooth+ccvr", "smooth.decay": 0.8}
    summary = quick_run(tmp_path / "unbroken", changes)
    assert list(summary["stages"]) == ["trained", "smooth", "ccvr"]
    quick_run(interrupted(tmp_path / "resumed", changes, 2), changes, resume=True)
    assert_same(weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"))
    assert "| `smooth` | Label smoothing" in method_table()


def test_the_guides_reducer_runs_and_is_described_by_its_own_docstring():
    updates = {f"c{n}": ([value], {}) for n, value in enumerate([-90.0, 1.0, 2.0, 7.0, 90.0])}
    assert aggregate([part("midhinge")], updates)[0] == [4]
    assert "| `midhinge` | The mean of the lower and the upper quartile. |" in method_table()


def test_the_guide_lists_every_field_of_what_hooks_receive():
    for kind in (Local, Plan, Batch, Contribution, Update, Release):
        [row] = re.findall(rf"^\| `{kind.__name__}` \|.*", GUIDE, re.M)
        assert [field.name for field in fields(kind) if f"`{field.name}`" not in row] == []


def test_both_of_its_halves_act(tmp_path):
    for name, changes in {
        "one": {"rounds": 1},
        "two": {"rounds": 2},
        "sharp": {"rounds": 1, "smooth.labels": 0},
    }.items():
        quick_run(tmp_path / name, changes | {"method": "smooth"})
    one, two, sharp = (checkpoint(tmp_path / name).model for name in ("one", "two", "sharp"))
    assert_close(weights(tmp_path / "two"), {name: (one[name] + two[name]) / 2 for name in one})
    assert (one["head.weight"] != sharp["head.weight"]).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "smoth"}, "Did you mean 'smooth'"),
        ({"smooth.decay": 2}, "smooth.decay = 2"),
        ({"method": "broken"}, "cannot be loaded from missing:Part"),
        ({"method": "misnamed"}, 'name = "misnamed"'),
    ],
)
def test_mistakes_are_named(tmp_path, changes, message):
    with pytest.raises(api.InputError, match=message):
        quick_run(tmp_path / "run", changes)
