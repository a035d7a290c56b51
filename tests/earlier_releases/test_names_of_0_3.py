"""0.3 took a column of patients' names for a feature. Its runs still resume, and new ones refuse.

`released/0.3/names` has such a run, interrupted in a simulation and at real sites, and the model of
the same run without the interruption.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import assert_close, stop_after, weights
from threaded_sites import NAMES

from fedmeadow import api
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.deployment import join as joining
from fedmeadow.deployment.direct.site import Connection

STORED = Path(__file__).parents[1] / "released" / "0.3" / "names"


def assert_ends_as_it_would_have(folder, summary):
    columns = api.load_model(folder).spec.inputs.columns
    assert columns == api.load_model(STORED / "completed").spec.inputs.columns
    assert "name" in [column.name for column in columns]
    assert_close(weights(folder), weights(STORED / "completed"), atol=1e-3)
    assert "Train anew before you share the model" in " ".join(summary["caveats"])


def test_a_simulation_keeps_its_encoding_through_two_resumes(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "names") / "interrupted"
    with pytest.raises(KeyboardInterrupt):
        api.run(out=folder, resume=True, engine="inline", report=stop_after(3))
    assert_ends_as_it_would_have(folder, api.run(out=folder, resume=True, engine="inline"))
    with pytest.raises(InputError, match="names patients"):
        api.run(folder / "config.toml", out=tmp_path / "new", engine="inline")


def test_real_sites_resume_without_sending_the_names_again(sites):
    shutil.copytree(STORED / "sites", sites.root, dirs_exist_ok=True)
    sites.data = {name: STORED / "data" / f"{name}.csv" for name in NAMES}
    sites.join(*NAMES, stay=True)
    reach = {"federation": sites.federation, "address": sites.address}
    assert_ends_as_it_would_have(sites.out, api.serve(out=sites.out, resume=True, **reach))
    [journal] = sites.root.glob("state/client-0/run-*/sent.jsonl")
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    earlier, latest = (json.dumps(line) for line in lines if "description" in line)
    assert "Patient A" in earlier
    assert "Patient A" not in latest
    with pytest.raises(RunError, match="shown only at the site"):
        api.serve(sites.out / "config.toml", out=sites.root / "new", **reach)


def test_join_starts_with_such_a_table_only_if_it_has_such_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "_serve_run", lambda *_: tmp_path)
    data = STORED / "data" / "client-0.csv"
    site = SiteSettings(name="client-0", data=str(data), state=str(tmp_path / "state"))
    unused = Connection("", "client-0")
    with pytest.raises(InputError, match="names patients"):
        joining.join(unused, site, 0, print)
    shutil.copytree(STORED / "sites" / "state", tmp_path / "state", dirs_exist_ok=True)
    said = []
    joining.join(unused, site, 0, said.append)
    assert "names patients" in said[0]
