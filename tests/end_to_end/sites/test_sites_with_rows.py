"""Real sites that hold tables and texts."""

import json
import threading

import pytest
from helpers import assert_same, weights
from row_files import by_site, patients, reviews, run, tiny_encoder, write_csv
from threaded_sites import NAMES

from fedmeadow import api
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site
from fedmeadow.client.worker import Worker
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.published import hub
from fedmeadow.common.modalities.tables.spec import Column, TableSpec
from fedmeadow.common.modalities.text.spec import TextSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.common.protocol.packing import pack
from fedmeadow.deployment.join import check_data
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.server.sites.agreement import agree
from fedmeadow.strategies.experiment import make_experiment

ROWS = patients(180, sites=NAMES)
TABLE = {"data.kind": "table", "rounds": 2}
DECLARED = {"data.columns": [{"name": "age", "range": [20, 90]}]}


def serve(sites, folder, changes):
    sites.data = {name: next(folder.glob(f"{name}*")) for name in NAMES}
    sites.join(*NAMES)
    keywords = {"out": sites.out, "federation": sites.federation, "address": sites.address}
    return api.serve(None, {"partition.clients": 3, "train.device": "cpu"} | changes, **keywords)


def described(sites):
    [journal] = sites.root.glob(f"state/{NAMES[0]}/*/sent.jsonl")
    return json.loads(journal.read_text().splitlines()[0])["description"]


def experiment(changes):
    return make_experiment(read_tables(None, TABLE | changes))


def site(tmp_path, rows, own=None, **settings):
    file = write_csv(tmp_path / "own.csv", rows)
    reading = json.dumps(own or {})
    return SiteSettings(
        name="east", data=str(file), state=str(tmp_path), reading=reading, **settings
    )


def test_sites_with_a_file_each_give_the_simulations_model(sites, tmp_path):
    folder, changes = by_site(tmp_path / "rows", ROWS), TABLE | {"data.validation": 0.1}
    serve(sites, folder, changes)
    run(folder, tmp_path / "simulated", changes)
    assert_same(weights(sites.out), weights(tmp_path / "simulated"))
    assert api.load_model(sites.out).spec == api.load_model(tmp_path / "simulated").spec
    assert [one["name"] for one in described(sites)["columns"]] == ["age", "dose", "smoker", "ward"]


def test_a_split_table_gives_the_simulations_model(sites, tmp_path):
    changes = {
        "data.source": str(write_csv(tmp_path / "rows.csv", ROWS)),
        "partition.scheme": "iid",
    }
    changes |= TABLE | {"partition.clients": 3}
    write_sites(experiment(changes), tmp_path / "split")
    serve(sites, tmp_path / "split" / "sites", TABLE)
    run(tmp_path / "rows.csv", tmp_path / "simulated", changes)
    assert_same(weights(sites.out), weights(tmp_path / "simulated"))


def test_under_secure_sums_no_column_is_reported(sites, tmp_path):
    summary = serve(
        sites, by_site(tmp_path / "rows", ROWS), TABLE | DECLARED | {"privacy.secure": True}
    )
    assert (summary["status"], described(sites)["columns"]) == ("completed", [])


@pytest.mark.parametrize("privacy", [{"secure": True}, {"epsilon": 4.0}])
def test_a_site_itself_withholds_the_reports_under_privacy(privacy, tmp_path):
    """Also from a server that has skipped its own check."""
    asked = experiment({"data.classes": ["ill", "well"]})
    assert describe_site(site(tmp_path, ROWS), asked)[0].inputs.columns
    hidden = asked.changed(privacy=asked.privacy.changed(**privacy))
    assert describe_site(site(tmp_path, ROWS), hidden)[0].inputs.columns == []


def test_a_site_raises_the_fewest_rows_of_a_category(tmp_path):
    info, _ = describe_site(site(tmp_path, ROWS, min_count=100), experiment({}))
    assert info.inputs.columns[-1].categories == {}


def test_a_server_cannot_reach_what_a_site_keeps_back(tmp_path):
    asked = experiment({})
    own = site(tmp_path, ROWS, {"data.drop-columns": ["age"]})
    info, federation = describe_site(own, asked)
    assert "age" not in [one.name for one in info.inputs.columns]
    spec = federation.pool.spec.with_inputs(TableSpec(columns=(Column(name="age"),)))
    with pytest.raises(InputError, match="is dropped"):
        Worker(RunSetup(start="", experiment=asked, model=spec), own)
    with pytest.raises(InputError, match="The model takes texts, and east has a table"):
        Worker(
            RunSetup(start="", experiment=asked, model=spec.with_inputs(TextSpec())),
            own,
        )
    remarks = [row | {"notes": one["text"]} for row, one in zip(ROWS, reviews(180), strict=True)]
    dropping = experiment({"data.drop-columns": ["age", "dose", "smoker", "ward"]})
    assert describe_site(site(tmp_path, remarks), dropping)[0].kind == "table"


def test_check_shows_the_columns_and_refuses_a_mistyped_one(tmp_path):
    assert "smoker yes-no" in " ".join(check_data(site(tmp_path, ROWS), print).split())
    with pytest.raises(InputError, match="no column 'agee'"):
        check_data(site(tmp_path, ROWS, {"data.drop-columns": ["agee"]}), print)


def test_a_server_that_expects_images_is_told_what_to_set(tmp_path):
    images = make_experiment({})
    info, _ = describe_site(site(tmp_path, ROWS), images)
    assert info.inputs.columns == []
    with pytest.raises(InputError, match=r'Set data\.kind = "table"'):
        agree({"east": info}, images)


@pytest.mark.exhaustive
def test_sites_get_the_encoder_once_and_only_from_the_server(sites, tmp_path, monkeypatch):
    rows = [row | {"site": NAMES[n % 3]} for n, row in enumerate(reviews())]
    folder, readers, find = by_site(tmp_path / "rows", rows), set(), hub.folder_of
    changes = {"model.name": tiny_encoder(tmp_path / "encoder"), "model.tune": "lora", "rounds": 2}
    changes["train.precision"] = "fp32"
    monkeypatch.setattr(
        hub, "folder_of", lambda *given: readers.add(threading.get_ident()) or find(*given)
    )
    receivers = []

    def noting_pack(parcels, flat):
        receivers.extend(name for name, parcel in parcels.items() if wire.FROZEN in parcel)
        return pack(parcels, flat)

    monkeypatch.setattr("fedmeadow.server.grids.packing.pack", noting_pack)
    serve(sites, folder, changes)
    assert readers == {threading.get_ident()}
    assert sorted(receivers) == sorted(NAMES)
    run(folder, tmp_path / "simulated", changes)
    assert_same(weights(sites.out), weights(tmp_path / "simulated"))
