"""Nothing that is tested on is also trained on, in a simulation and in its rehearsal."""

import os
from pathlib import Path

import numpy as np
import pytest
from data_files import FORMATS, load, notes_of, pictures, write_source
from helpers import QUICK, assert_same, quick_run, weights

from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.federation import build_federation, build_site
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

TABLES = FORMATS[1:]


@pytest.mark.parametrize("patients", [["007", "7"], ["P7", "p007"]])
def test_a_patient_in_two_spellings_is_a_leak(tmp_path, patients):
    source = write_source(tmp_path, "manifest", "ab", patient=patients, split=["train", "test"])
    with pytest.raises(InputError, match=f"'{patients[1]}', also written '{patients[0]}', in both"):
        load(source)


def test_a_patient_as_a_whole_number_and_as_a_float_is_a_leak(tmp_path):
    splits = {"x": pictures(2), "y": [0, 1], "x_test": pictures(1), "y_test": [0]}
    np.savez(tmp_path / "a.npz", **splits, group=[7, 8], group_test=[7.0])
    with pytest.raises(InputError, match="in both its training and its test"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("kind", TABLES)
def test_a_patient_in_two_spellings_is_kept_whole(tmp_path, kind):
    patients = [form.format(n) for form in ("{}", "{:03}") for n in range(20)]
    federation = load(write_source(tmp_path, kind, [0, 1] * 20, group=patients))
    assert federation.pool.groups.tolist() == [*range(20)] * 2
    assert "20 are written in several ways" in federation.notes[0]


def test_two_sites_may_each_have_a_patient_seven(tmp_path):
    columns = {"site": "nnss", "group": ["7", "7", "007", "007"]}
    source = write_source(tmp_path, "manifest", "abab", **columns)
    assert load(source).pool.groups.tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize("kind", TABLES)
def test_groups_that_are_the_classes_are_refused(tmp_path, kind):
    source = write_source(tmp_path, kind, ["ill", "well"] * 10, group=["case", "control"] * 10)
    with pytest.raises(InputError, match=r"only 2 groups.*column 'group'.*study arm"):
        load(source)


def test_a_few_large_groups_are_said(tmp_path):
    source = write_source(tmp_path, "manifest", "aabb" * 5, group=["case", "control"] * 10)
    assert "has only 2 groups. A column 'group' names patients" in notes_of(source)


@pytest.mark.parametrize("path", ["img/../img/1.png", "linked/1.png"])
def test_an_image_under_two_paths_is_listed_twice(tmp_path, path):
    file = Path(write_source(tmp_path, "manifest", "abab"))
    (tmp_path / "linked").symlink_to("img")
    file.write_text(f"{file.read_text()}{path},b\n")
    with pytest.raises(InputError, match=r"line 6: .* on line 3 already"):
        load(file)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_two_links_to_one_image_are_said(tmp_path, link):
    file = Path(write_source(tmp_path, "manifest", "abab"))
    link(tmp_path / "img/1.png", tmp_path / "same.png")
    file.write_text(f"{file.read_text()}same.png,b\n")
    assert "one file in two ways: 3 and 6" in notes_of(file, {"data.strict": False})


@pytest.mark.parametrize("scheme", ["column", "iid"])
@pytest.mark.parametrize("given", [False, True])
def test_a_rehearsed_site_holds_what_its_simulated_twin_holds(tmp_path, scheme, given):
    rng = np.random.default_rng(0)
    patients, sites = rng.integers(40, size=200), rng.integers(3, size=200)
    columns = {"group": patients, "site": sites}
    if given:  # each site counts its own patients
        columns["split"] = np.where((patients + sites) % 4, "train", "test")
    source = write_source(tmp_path / "data", "manifest", rng.integers(3, size=200), **columns)
    changes = {"data.source": source, "data.validation": 0.3, "partition.scheme": scheme}
    experiment = make_experiment(read_tables(None, QUICK | changes))
    simulated = build_federation(experiment)
    assert list(write_sites(experiment, tmp_path)) == list(simulated.clients)
    deployed = make_experiment(read_tables(tmp_path / "experiment.toml", {}))
    for name, twin in simulated.clients.items():
        settings = SiteSettings(name=name, data=str(tmp_path / "sites" / name))
        site = build_site(settings.adopt(deployed), name, simulated.pool.spec)
        assert not site.notes
        for split in ("train", "validation", "test"):
            own, twins = getattr(site.clients[name], split), getattr(twin, split)
            np.testing.assert_array_equal(site.pool.inputs(own), simulated.pool.inputs(twins))
            np.testing.assert_array_equal(site.pool.labels[own], simulated.pool.labels[twins])


def test_written_sites_with_groups_train_the_same_model(tmp_path):
    patients = np.random.default_rng(0).integers(40, size=120)
    source = write_source(tmp_path / "data", "npz", [0, 1, 2] * 40, group=patients)
    changes = {"data.source": source, "data.validation": 0.3, "partition.scheme": "iid"}
    write_sites(make_experiment(read_tables(None, QUICK | changes)), tmp_path)
    quick_run(tmp_path / "dealt", changes)
    written = {"data.source": tmp_path / "sites", "partition.scheme": "column"}
    # A patient is at several sites, so their folders hold the validation examples already.
    assert read_tables(tmp_path / "experiment.toml", {})["data"]["validation"] == 0
    written["data.validation"] = 0.0
    quick_run(tmp_path / "written", changes | written)
    assert_same(weights(tmp_path / "written"), weights(tmp_path / "dealt"))
