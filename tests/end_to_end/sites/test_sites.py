"""Methods and tools give on sites what they give in simulation."""

import threading

import pytest
from helpers import assert_same, quick_run, weights, write_class_folders
from threaded_sites import NAMES, SETTINGS

from fedmeadow import api
from fedmeadow.common.models import pretrained


def as_sites(sites):
    """Return settings that simulate the sites' own folders, and so keep the floors of sites."""
    folders = [str(sites.data[name]) for name in NAMES]
    return SETTINGS | {"data.source": folders, "partition.scheme": "column"}


@pytest.mark.exhaustive
def test_fedfd_with_a_site_that_states_its_limit_equals_the_simulation(sites):
    changes = {"method": "heterofl+fedfd", "model.name": "convnet", "model.widths": [1.0, 0.5]}
    proxy = write_class_folders(sites.root / "proxy", {"any": 16})
    changes |= {"distill.proxy": str(proxy), "rounds": 2}
    sites.join("client-0", "client-1")
    sites.join("client-2", config={"max-width": 0.5})
    sites.serve(changes)
    quick_run(sites.root / "twin", SETTINGS | changes | {"model.limits": [1.0, 1.0, 0.5]})
    assert_same(weights(sites.out), weights(sites.root / "twin"))
    assert api.load_model(next((sites.root / "state" / "client-2").iterdir())).spec.width == 0.5


def test_a_secure_sum_crosses_the_wire(sites):
    changes = {"method": "lda", "rounds": 1, "lda.secure": True}
    sites.join(*NAMES)
    sites.serve(changes)
    quick_run(sites.root / "twin", SETTINGS | changes)
    assert_same(weights(sites.out), weights(sites.root / "twin"))


@pytest.mark.exhaustive
def test_auto_chooses_for_sites_as_for_their_simulation(sites):
    changes = {"method": "auto", "rounds": 1}
    sites.join(*NAMES)
    choice = sites.serve(changes)["auto"]
    assert choice["tried"]
    assert choice == quick_run(sites.root / "twin", as_sites(sites) | changes)["auto"]
    assert_same(weights(sites.out), weights(sites.root / "twin"))


@pytest.mark.exhaustive
def test_auto_goes_on_without_a_model_that_a_site_does_not_allow(sites):
    sites.join("client-0", "client-1")
    sites.join("client-2", config={"methods": "ccvr,lda,prior"})
    summary = sites.serve({"method": "auto", "model.name": "auto", "data.image-size": 16})
    assert {entry["model"] for entry in summary["auto"]["tried"]} == {"cnn"}
    assert any("does not allow the method 'patches'" in note for note in summary["notes"])


def test_a_diagnosis_on_sites_measures_as_in_simulation_and_shares_no_model(sites, tmp_path):
    sites.join(*NAMES)
    keywords = {"federation": sites.federation, "address": sites.address}
    settings = SETTINGS | {"rounds": 1}
    real = api.diagnose(None, settings, out=tmp_path / "real", **keywords)
    twin = as_sites(sites) | {"rounds": 1}
    simulated = api.diagnose(None, twin, out=tmp_path / "simulated", engine="inline")
    assert real["tried"]
    for key in ("measures", "recommended", "tried"):
        assert real[key] == simulated[key]
    assert [bool(one["findings"]["diagnostics"]["cka"]) for one in (real, simulated)] == [
        False,
        True,
    ]


@pytest.mark.exhaustive
def test_sites_start_from_weights_that_only_the_server_has(sites, tmp_path, monkeypatch):
    quick_run(tmp_path / "earlier", SETTINGS)
    changes = {"model.pretrained": tmp_path / "earlier"}
    quick_run(tmp_path / "simulated", SETTINGS | changes)
    readers, read = set(), pretrained.locate_weights
    monkeypatch.setattr(
        pretrained, "locate_weights", lambda path: readers.add(threading.get_ident()) or read(path)
    )
    sites.join(*NAMES)
    sites.serve(changes)
    assert_same(weights(sites.out), weights(tmp_path / "simulated"))
    assert readers == {threading.get_ident()}
