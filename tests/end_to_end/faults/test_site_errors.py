"""The server learns the kind of a site's failure, and only the site's own log has the cause."""

import json

import pytest
import tomli_w
from deployments import SuperLink
from flwr.app import ConfigRecord, Context, Message, RecordDict
from helpers import QUICK, tiny_model, write_class_folders
from machines import Network, wait_until
from row_files import patients, write_csv
from typer.testing import CliRunner

from fedmeadow.cli.main import app as cli
from fedmeadow.client.app import app as client_app
from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.handshake import SETUP, RunSetup
from fedmeadow.common.protocol.messages import TrainRequest
from fedmeadow.common.protocol.packing import pack, unpack
from fedmeadow.deployment.attendant import Attendant
from fedmeadow.launch.environment import quiet_flower
from fedmeadow.server.grids.base import new_run, stamp
from fedmeadow.strategies.experiment import make_experiment

MODEL = tiny_model()
TRAIN = TrainRequest(model=MODEL.arrays(), round=1, parts='{"fedavg": {}}')
IMAGES = QUICK | {"method": "fedavg"}
TABLE = {"data.kind": "table"}
DECLARED = TABLE | {"data.columns": [{"name": "age", "range": [20, 90]}]}
SECURE = {"privacy.secure": True}


class JoinedSite:
    """The part of `join` that answers, which the direct and the SuperLink connection share."""

    def __init__(self, root, data, **config):
        self.root = root
        self.log = []
        self.config = {"name": "north", "data": str(data), "state": str(root / "state")} | config

    def message(self, changes, request=None, spec=MODEL.spec):
        new_run()
        experiment = make_experiment(read_tables(None, changes))
        setup = RunSetup(start="", experiment=experiment, run="first", model=spec)
        parcels = {"north": RequestEncoder(FrozenArrays()).encode(request)} if request else {}
        content = pack(parcels, flat=True)
        content[SETUP] = ConfigRecord({SETUP: setup.model_dump_json()})
        message = Message(content, 1, request.kind if request else wire.DESCRIBE)
        stamp(message)
        return message

    def tells_server(self, changes, request=None, **keywords):
        """Return the error in the site's reply, or None."""
        attendant = Attendant(SiteSettings.of(self.config), self.log.append)
        with quiet_flower():
            reply = attendant.answer(self.message(changes, request, **keywords))
        if reply.has_error():
            return reply.error.reason
        answer = unpack(reply.content)["north"] if request else None
        return answer if isinstance(answer, str) else None

    def keeps(self, secret, reason):
        """Say whether the secret is in the site's log, and neither it nor a path has left."""
        has_left = secret in reason or self.root.name in reason
        return secret in " ".join(self.log) and not has_left


@pytest.fixture
def with_images(tmp_path):
    return JoinedSite(tmp_path, write_class_folders(tmp_path / "data", dict.fromkeys("012", 10)))


def with_rows(root, rows, **config):
    return JoinedSite(root, write_csv(root / "ward-7.csv", rows), **config)


@pytest.mark.parametrize("request_", [None, TRAIN], ids=["roll call", "round"])
def test_a_damaged_file_is_named_only_at_the_site(request_, with_images, tmp_path):
    (tmp_path / "data" / "1" / "Jane_Doe_1961.png").write_bytes(b"no image")
    reason = with_images.tells_server(IMAGES, request_)
    assert with_images.keeps("Jane_Doe_1961", reason)
    assert "Its data cannot be read" in reason


@pytest.mark.parametrize("changes", [TABLE, DECLARED])
def test_a_cell_and_its_place_are_shown_only_at_the_site(changes, tmp_path):
    rows = patients()
    rows[4]["age"] = "Jane Doe"
    site = with_rows(tmp_path, rows)
    reason = site.tells_server(changes)
    assert site.keeps("line 6: the column 'age' holds 'Jane Doe'", reason)
    assert "Jane" not in reason
    assert "no clear number" in reason


def test_a_patient_in_two_splits_is_named_only_at_the_site(tmp_path):
    splits = ("train", "test")
    rows = [
        row | {"patient": "Jane Doe", "split": splits[number % 2]}
        for number, row in enumerate(patients())
    ]
    site = with_rows(tmp_path, rows)
    assert site.keeps("Jane Doe", site.tells_server(TABLE))


@pytest.mark.parametrize("changes", [TABLE, DECLARED | SECURE])
def test_a_file_that_fails_before_its_kind_is_known_is_not_named(changes, tmp_path):
    site = with_rows(tmp_path, patients())
    (tmp_path / "ward-7.csv").write_text("")
    assert site.keeps("ward-7.csv", site.tells_server(changes))


def test_an_unexpected_error_leaves_only_as_its_type(with_images, monkeypatch):
    def fail(*_):
        raise KeyError("Jane Doe")

    monkeypatch.setattr(MeadowClient, "train", fail)
    reason = with_images.tells_server(IMAGES, TRAIN)
    assert with_images.keeps("Jane Doe", reason)
    assert "KeyError" in reason


@pytest.mark.parametrize("changes", [IMAGES, IMAGES | SECURE])
def test_the_state_folder_is_not_named(changes, with_images, tmp_path):
    (tmp_path / "state" / "north").mkdir(parents=True)
    (tmp_path / "state" / "north" / "first").touch()
    reason = with_images.tells_server(changes)
    assert with_images.keeps(str(tmp_path / "state"), reason)
    assert "its state folder" in reason


def test_a_bare_node_keeps_the_cause_in_pythons_log(with_images, tmp_path, caplog):
    (tmp_path / "data" / "1" / "Jane_Doe.png").write_bytes(b"no image")
    context = Context(1, 0, with_images.config, RecordDict(), {})
    reply = client_app(with_images.message(IMAGES), context)
    assert "Jane_Doe" not in reply.error.reason
    assert "Jane_Doe" in caplog.text


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        ({"methods": "fedavg"}, TABLE, "does not allow the method 'glm'"),
        ({"require": "secure"}, TABLE, "Set privacy.secure = true"),
        ({"factories": ""}, TABLE | {"model.name": "helpers:mlp"}, "name it with --factory"),
        ({}, TABLE | {"data.label-column": "age"}, "names the column data.label-column"),
        ({"reading": json.dumps({"data.drop-columns": "age"})}, DECLARED, "'age', which is drop"),
    ],
)
def test_what_holds_no_data_reaches_the_operator_in_full(config, changes, words, tmp_path):
    reason = with_rows(tmp_path, patients(), **config).tells_server(changes)
    assert words in reason
    assert "ward-7" not in reason


@pytest.mark.parametrize("privacy", [{}, SECURE])
def test_a_caveat_that_depends_on_the_experiment_is_in_the_sites_log(privacy, tmp_path):
    site = with_rows(tmp_path, patients())
    narrow = {"data.columns": [{"name": "age", "range": [30, 70]}], "data.only-listed": True}
    assert site.tells_server(TABLE | narrow | privacy) is None
    said = " ".join(site.log)
    assert "'age' are outside its range" in said
    assert "not in data.columns, and so not used: dose" in said


@pytest.mark.parametrize("privacy", [{}, SECURE])
def test_a_site_in_another_unit_refuses_and_only_its_log_names_the_column(privacy, tmp_path):
    site = with_rows(tmp_path, [row | {"age": 12 * int(row["age"])} for row in patients()])
    reason = site.tells_server(DECLARED | {"data.only-listed": True} | privacy)
    assert site.keeps("'age' are outside its range", reason)
    assert ("do not fit data.columns" in reason) == (not privacy)


def test_check_tries_a_table_against_a_declaration(tmp_path):
    command = ["check", "--data", str(write_csv(tmp_path / "rows.csv", patients())), "--set"]
    fitting = CliRunner().invoke(cli, [*command, 'data.columns=[{name="age", range=[20, 90]}]'])
    assert "age number" in " ".join(fitting.stdout.split())
    other = CliRunner().invoke(cli, [*command, 'data.columns=[{name="age", range=[0, 1]}]'])
    assert other.exit_code == 2
    assert "'age' are outside its range" in other.stderr


@pytest.mark.processes
@pytest.mark.exhaustive
def test_behind_a_superlink_caveats_and_causes_are_in_the_sites_own_log(tmp_path):
    rows = patients()
    write_csv(tmp_path / "sites" / "client-0" / "train.csv", rows)
    months = [row | {"age": 12 * int(row["age"])} for row in rows]
    write_csv(tmp_path / "sites" / "client-1" / "train.csv", months)
    write_csv(tmp_path / "sites" / "client-2" / "train.csv", patients(seed=1))
    narrow = {"columns": [{"name": "age", "range": [30, 70]}]}
    experiment = {"data": narrow, "partition": {"clients": 3}}
    (tmp_path / "experiment.toml").write_text(tomli_w.dumps(experiment))
    with SuperLink(tmp_path, Network()) as deployment:
        run = deployment.submit()
        wait_until(lambda: run.status is not None, "the run")
        assert "client-1 could not load the experiment: Its values do not fit" in run.output
        assert "Check its unit" in deployment.services["client-1"].output
        other = deployment.services["client-0"]
        wait_until(lambda: "'age' are outside its range" in other.output, "the caveat", 60)
