"""Data that names its sites is simulated with them, and other data is dealt to made-up clients."""

import tomllib

import pytest
from helpers import write_class_folders
from row_files import SITES, by_site, patients, without, write_csv

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.strategies.experiment import make_settings

DEALT = [f"client-{number}" for number in range(10)]


def clients_of(source, changes=None):
    tables = read_tables(None, {"data.source": source, "data.strict": False} | (changes or {}))
    return list(build_federation(make_settings(tables)).clients)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, list(SITES)),
        ({"partition.alpha": 0.1}, DEALT),
        ({"partition.clients": 10}, DEALT),
        ({"partition.clients": 10, "partition.scheme": "auto"}, list(SITES)),
        ({"partition.leave-out": "east"}, list(SITES)),
        ({"format": 2}, DEALT),
        ({"data.site-column": "none"}, DEALT),
    ],
)
def test_a_column_of_sites_is_used_unless_dealt_clients_are_asked_for(tmp_path, changes, expected):
    assert clients_of(write_csv(tmp_path / "rows.csv", patients()), changes) == expected


def test_one_site_or_a_site_for_every_few_rows_is_no_federation(tmp_path):
    assert clients_of(write_csv(tmp_path / "one.csv", patients(sites=["east"]))) == DEALT
    many = write_csv(tmp_path / "many.csv", patients(200, sites=[f"s{n}" for n in range(21)]))
    assert clients_of(many) == DEALT
    assert len(clients_of(many, {"data.site-column": "site"})) == 21


def test_files_are_sites_in_a_folder_and_in_a_list(tmp_path):
    folder = by_site(tmp_path / "files", patients())
    assert clients_of(folder) == clients_of(sorted(folder.iterdir())) == list(SITES)


@pytest.mark.parametrize("names", [("train", "test"), ("part-000", "part-001"), ("ill", "well")])
def test_files_of_splits_shards_or_classes_are_no_sites(tmp_path, names):
    rows = without(patients(), "site")
    halves = [rows[:100], rows[100:]]
    if "ill" in names:
        halves = [[row for row in rows if row["label"] == name] for name in names]
    for name, half in zip(names, halves, strict=True):
        write_csv(tmp_path / f"{name}.csv", half)
    assert clients_of(tmp_path) == DEALT


def test_folders_that_share_classes_are_sites_unless_they_may_be_classes(tmp_path):
    for site in ("north", "south"):
        write_class_folders(tmp_path / "sites" / site, {"cat": 6, "dog": 6})
    assert clients_of(tmp_path / "sites") == ["north", "south"]
    assert clients_of(tmp_path / "sites", {"data.classes": ["cat", "dog"]}) == ["north", "south"]
    assert clients_of(tmp_path / "sites" / "north", {"partition.scheme": "auto"}) == DEALT
    assert clients_of(tmp_path / "sites", {"data.classes": ["north", "south"]}) == DEALT
    for diagnosis in ("benign", "malignant"):
        write_class_folders(tmp_path / "zoomed" / diagnosis, {"40X": 6, "100X": 6})
    with pytest.raises(InputError, match="look like sites"):
        clients_of(tmp_path / "zoomed")


def test_a_run_stores_the_scheme_that_applied_and_resumes_with_the_same_command(tmp_path):
    experiment = tmp_path / "experiment.toml"
    write_csv(tmp_path / "rows.csv", patients())
    experiment.write_text('[data]\nsource = "rows.csv"\n')
    out = tmp_path / "run"
    api.run(experiment, {"rounds": 1}, out=out, engine="inline")
    summary = api.run(experiment, {"rounds": 2}, out=out, engine="inline", resume=True)
    assert [client["name"] for client in summary["clients"]] == list(SITES)
    assert tomllib.loads((out / "config.toml").read_text())["partition"]["scheme"] == "column"
