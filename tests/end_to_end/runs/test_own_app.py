"""A user's own Flower app: the guide's changes to it, and the methods in real Flower processes."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import own_simulation
import pytest
from flower_app import APP, run_app
from flower_runs import flwr_run, running
from helpers import assert_close
from manual_pages import DOCS, blocks
from own_apps import RecordingGrid

from fedmeadow.launch.environment import offline_environment
from fedmeadow.strategies import named

GUIDE = (DOCS / "guides/flower.md").read_text()


def changes_under(heading):
    """Return the file, the old text and the new text of each hunk in a section's first diff."""
    section = GUIDE.partition(f"\n## {heading}\n")[2]
    diff = next(block for language, block in blocks(section) if language == "diff")
    hunks = []
    for file, body in re.findall(r"^--- (\S+)\n((?:(?!--- ).*\n)+)", diff, re.MULTILINE):
        for hunk in body.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old = "".join(line[1:] or "\n" for line in lines if line[0] != "+")
            new = "".join(line[1:] or "\n" for line in lines if line[0] != "-")
            hunks.append((file, old, new))
    changed = re.findall(r"^[+-](?!-- ) *\S", diff, re.MULTILINE)
    return hunks, len(changed)


def replace_once(sources, file, old, new):
    assert sources[file].count(old) == 1, (file, old)
    sources[file] = sources[file].replace(old, new)


def plain_app():
    """Return the example's sources as they were before FedMeadow."""
    sources = {file.name: file.read_text() for file in APP.glob("*.py")}
    del sources["methods.py"]
    client = sources["client_app.py"].replace("from mixed import model_for\n", "")
    sources["client_app.py"] = client.replace("model_for(context)", "Net()").replace(
        "model_for", "Net"
    )
    for file, old, new in changes_under("FedLoGe")[0]:
        if file != "server_app.py":
            replace_once(sources, file, new, old)
    imported = "from flwr.serverapp.strategy import FedAvg"
    replace_once(sources, "server_app.py", "from methods import choose_strategy", imported)
    replace_once(sources, "server_app.py", "choose_strategy(context)", "FedAvg()")
    assert not any("fedmeadow" in source for source in sources.values())
    return sources


@pytest.mark.parametrize(
    ("method", "most", "nodes", "epochs", "quick"),
    [
        ("CCVR", 5, 2, 2, {"samples": 50}),
        ("FedLoGe", 10, 2, 2, {"steps": 10}),
        ("FedFD", 10, 3, 8, {"orthogonal": False}),
    ],
)
@pytest.mark.sampled
def test_the_guides_few_lines_add_a_method_to_the_plain_app(
    method, most, nodes, epochs, quick, tmp_path, monkeypatch, request
):
    hunks, changed_lines = changes_under(method)
    assert changed_lines <= most  # a line that is replaced counts twice
    sources = plain_app()
    for hunk in hunks:
        replace_once(sources, *hunk)
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
        request.addfinalizer(lambda name=name: sys.modules.pop(Path(name).stem, None))
    monkeypatch.syspath_prepend(tmp_path)
    parts = []
    make_part = named.make_part

    def make_quick_part(name, options):
        parts.append(name)
        return make_part(name, options | quick)

    monkeypatch.setattr(named, "make_part", make_quick_part)
    scores = run_app(
        {"method": method.lower(), "num-server-rounds": 2, "local-epochs": epochs}, nodes
    )
    assert parts == [method.lower()]
    assert scores["balanced_accuracy"] > 0.2


@pytest.mark.processes
def test_flowers_simulation_gives_what_one_process_gives(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # the paths of Ray's sockets have a limit
        paths = {"RAY_TMPDIR": short, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, own_simulation.__file__, tmp_path / "outcomes.json"]
        with running(command, env=offline_environment(tmp_path) | paths) as simulation:
            expected = own_simulation.run_each(RecordingGrid(own_simulation.client_app()))
            assert simulation.wait(timeout=400) == 0
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    assert "not the one that attach was given" in outcomes.pop("refusal")
    assert outcomes.keys() == {"ccvr", "lda", "fedloge", "fedpw", "fedfd"}
    assert "personal_accuracy" in outcomes["fedloge"]["scores"]
    for name, outcome in outcomes.items():
        assert outcome["scores"] == pytest.approx(expected[name]["scores"], abs=0.01)
        # Virtual features are drawn along eigenvectors, whose signs turn with the last bit.
        drawn = {"out.weight", "out.bias"} if name == "ccvr" else set()
        arrays = {key: np.array(a) for key, a in outcome["arrays"].items() if key not in drawn}
        assert_close(arrays, {key: expected[name]["arrays"][key] for key in arrays}, atol=1e-4)


def final_accuracy(output):
    found = re.search(r"Final balanced_accuracy: ([\d.]+)", output)
    assert found, output
    return float(found[1])


@pytest.mark.processes
@pytest.mark.exhaustive
def test_fedpw_runs_in_the_example_under_flwr_run(tmp_path):
    assert final_accuracy(flwr_run(tmp_path, APP, 'method="fedpw" num-server-rounds=15')) > 0.5


@pytest.mark.processes
@pytest.mark.exhaustive
def test_ccvr_runs_in_the_example_behind_a_superlink_with_supernodes(tmp_path):
    output = flwr_run(tmp_path, APP, 'method="ccvr" num-server-rounds=1', 2, simulated=False)
    assert final_accuracy(output) > 0.5
