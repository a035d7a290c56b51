"""What a release promised: its programs keep working, and its files keep opening.

Add to `released/`, and never change or regenerate what is there.
"""

import inspect
import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import typer
from helpers import QUICK, assert_close, metrics, quick_run, weights
from outside import install
from safetensors.numpy import load_file
from threaded_sites import NAMES, SETTINGS

from fedmeadow import api, methods
from fedmeadow.cli.main import app
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Experiment
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.registry import METHODS, make_part

RELEASED = Path(__file__).parents[1] / "released"
MODULES = (
    "fedmeadow.api",
    "fedmeadow.client",
    "fedmeadow.methods",
    "fedmeadow.server",
    "fedmeadow.strategies",
)


def commands(group, prefix):
    for name, command in group.commands.items():
        yield f"{prefix} {name}"
        for parameter in command.params:
            yield from (f"{prefix} {name} {flag}" for flag in parameter.opts if flag[0] == "-")
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")


def surface():
    yield from commands(typer.main.get_command(app), "fedmeadow")
    options = {name: make_part(name, {}).options.model_dump() for name in METHODS}
    yield from (f"key {key}" for key in Experiment(options=options).to_flat())
    yield from (f"method {name}" for name in METHODS)
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found = getattr(module, name)
            callable_ = inspect.isfunction(found) or module.__name__ == "fedmeadow.strategies"
            parameters = inspect.signature(found).parameters.values() if callable_ else ()
            ordered = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
            yield f"{module.__name__}.{name}({', '.join(ordered)})"
            yield from (
                f"{module.__name__}.{name} {p.name}="
                for p in parameters
                if p.kind == p.KEYWORD_ONLY
            )


def test_the_public_surface_is_the_listed_one():
    """A new line is a new promise. A missing line breaks one."""
    assert set(surface()) == set((RELEASED / "surface.txt").read_text().splitlines())


def members(name):
    """A method comes with its parameters, and a dataclass's fields count as members."""
    kind = getattr(methods, name)
    fields = list(getattr(kind, "__dataclass_fields__", ()))
    own = vars(kind()) if name == "Part" else ()
    for member in {*dir(kind), *fields, *own}:
        if member.startswith("_") and (name, member) != ("Part", "__init__"):
            continue
        found = getattr(kind, member, None)
        if inspect.isfunction(found) and member not in fields:
            _, *parameters = inspect.signature(found).parameters.values()
            required = [p.name for p in parameters if p.default is p.empty]
            yield f"{name}.{member}({', '.join(required)})"
            yield from (f"{name}.{member} {p.name}=" for p in parameters if p.name not in required)
        else:
            yield f"{name}.{member}"


def test_what_outside_methods_are_written_with_keeps_its_members():
    """The list has what the manual shows. New members and optional parameters are allowed."""
    released = set((RELEASED / "members.txt").read_text().splitlines())
    classes = {line.partition(".")[0] for line in released}
    assert released - {line for name in classes for line in members(name)} == set()


def test_an_interrupted_run_of_0_1_resumes_to_the_model_that_it_would_have_had(tmp_path):
    shutil.copytree(RELEASED / "0.1" / "interrupted", tmp_path, dirs_exist_ok=True)
    summary = api.run(out=tmp_path, resume=True, engine="inline")
    assert (summary["rounds"], metrics(tmp_path)[:2]) == (3, metrics(RELEASED / "0.1/interrupted"))
    completed = RELEASED / "0.1" / "completed"
    # Another CPU rounds differently.
    assert_close(weights(tmp_path), weights(completed), atol=1e-3)
    for file in completed.glob("clients/*/personal.safetensors"):
        old, new = (
            api.load_model(f, factory="helpers:mlp")
            for f in (file, tmp_path / file.relative_to(completed))
        )
        assert old.arrays()["head.weight"] == pytest.approx(new.arrays()["head.weight"], abs=1e-3)


def test_a_run_of_0_2_on_real_sites_resumes_with_their_state(sites, tmp_path):
    shutil.copytree(RELEASED / "0.2" / "sites", sites.root, dirs_exist_ok=True)
    sites.join(*NAMES)
    summary = sites.serve({"faults.grace": 60}, resume=True)
    assert (summary["rounds"], summary["caveats"]) == (3, [])
    quick_run(tmp_path / "unbroken", SETTINGS)
    assert_close(weights(sites.out), weights(tmp_path / "unbroken"), atol=1e-3)


def test_a_method_written_for_0_2_gives_the_models_that_it_gave(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "0.2")
    install(monkeypatch, import_module("methods_of_0_2").Everything)
    stored = RELEASED / "0.2" / "outside"
    api.run(stored / "config.toml", out=tmp_path, engine="inline")
    for name in ("model.safetensors", "clients/client-0/personal.safetensors"):
        assert_close(load_file(tmp_path / name), load_file(stored / name), atol=1e-4)


def test_a_completed_run_of_0_1_loads_reports_and_serves_as_a_start(tmp_path):
    folder = shutil.copytree(RELEASED / "0.1" / "widths", tmp_path / "run")
    stored = json.loads((folder / "summary.json").read_text())
    assert api.run(out=folder, resume=True, engine="inline") == stored
    assert api.load_model(folder, width=0.0625).spec.width == 0.0625
    assert stored["method"] in RunFolder(folder).rewrite_report().read_text()
    start = {"model.pretrained": RELEASED / "0.1" / "completed", "model.name": "helpers:mlp"}
    assert (
        api.run(None, start | {"rounds": 0}, out=tmp_path / "new", engine="inline")["accuracy"]
        > 0.7
    )


def test_a_run_of_format_1_keeps_its_defaults_when_its_command_is_repeated(tmp_path):
    changes, keywords = QUICK | {"rounds": 2}, {"methods": ["fedpw"], "engine": "inline"}
    api.compare(None, changes | {"format": 1}, out=tmp_path, **keywords)
    api.compare(None, changes, out=tmp_path, seeds=2, **keywords)
    quick_run(tmp_path / "fedpw" / "seed-0", {"rounds": 2, "method": "fedpw"}, resume=True)
    for seed in ("seed-0", "seed-1"):
        options = read_tables(tmp_path / "fedpw" / seed / "config.toml", {})["fedpw"]
        assert (options["mask-rate"], options["consensus"]) == (0.8, "product")
