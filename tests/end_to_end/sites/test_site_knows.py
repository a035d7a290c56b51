"""A site keeps a record of a run, holds the server to its terms, and may stay for more."""

import json
import stat
import tomllib

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from helpers import metrics, tiny_model
from threaded_sites import NAMES, SETTINGS

from fedmeadow import api
from fedmeadow.client.app import app as client_app
from fedmeadow.client.site.terms import Terms
from fedmeadow.common.cache_folder import cache_folder
from fedmeadow.common.config.settings import Experiment, Model
from fedmeadow.common.errors import RunError
from fedmeadow.common.protocol.codec import RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.handshake import SETUP, RunSetup
from fedmeadow.common.protocol.messages import QueryRequest
from fedmeadow.common.protocol.packing import pack, unpack
from fedmeadow.server.grids.base import new_run, stamp


def test_a_site_keeps_the_experiment_its_scores_and_what_it_sent(sites):
    (state := sites.root / "state" / "client-1").mkdir(0o755, parents=True)
    sites.join(*NAMES, config={"methods": "fedloge,ccvr"})
    summary = sites.serve({"rounds": 2})
    [folder] = state.iterdir()
    experiment = tomllib.loads((folder / "experiment.toml").read_text())
    assert (experiment["method"], experiment["rounds"]) == ("fedloge+ccvr", 2)
    scores = json.loads((folder / "scores.json").read_text())
    assert scores["accuracy"] == summary["clients"][1]["accuracy"]

    lines = [json.loads(line) for line in (folder / "sent.jsonl").read_text().splitlines()]
    assert lines[0]["description"]["samples"] == summary["clients"][1]["samples"]
    trained = [line for line in lines if line["task"] == "training"]
    assert [line["round"] for line in trained] == [1, 2]
    assert 0 < metrics(sites.out)[0]["bytes_up"] / 3 - sum(trained[0]["bytes"].values()) < 1000
    [statistics] = (line for line in lines if line.get("question") == "statistics")
    assert list(statistics["methods"]) == ["ccvr"]
    words = 1 + 2 * 10 * (1 + 24 + 24 * 25 // 2)
    assert list(statistics["shapes"].values()) == [[words, 7]]
    for private in (state, cache_folder() / "decoded"):
        assert stat.S_IMODE(private.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("terms", "changes", "reason"),
    [
        ({"methods": "fedloge"}, {}, "does not allow the method 'ccvr'"),
        ({"methods": "fedloge+ccvr"}, {"model.head": "lda"}, "model.head.*'lda'"),
        ({"min-count": 5}, {"ccvr.min-count": 4}, "fewer than 5 examples.*'ccvr' is 4"),
    ],
)
def test_a_site_refuses_before_it_sends_anything(sites, terms, changes, reason):
    sites.join("client-0", config=terms)
    with pytest.raises(RunError, match=f"client-0.*{reason}"):
        sites.serve(changes)
    [record] = (sites.root / "state").rglob("sent.jsonl")
    assert set(json.loads(record.read_text())) == {"format", "time", "task", "error", "experiment"}


@pytest.mark.parametrize("terms", [{"methods": "fedavg"}, {"min-count": 5}])
def test_a_request_is_held_to_the_terms_whatever_the_experiment_said(sites, monkeypatch, terms):
    monkeypatch.setattr(Terms, "check_experiment", lambda *_: None)
    sites.join(*NAMES, config=terms)
    with pytest.raises(RunError, match="The site"):
        sites.serve({"method": "ccvr", "ccvr.min-count": 1, "rounds": 1})
    for record in (sites.root / "state").rglob("sent.jsonl"):
        assert "statistics/sums" not in record.read_text()
        assert "masked values" not in record.read_text()


def ask_site(sites, terms, setup, parts="{}"):
    """As a server might that does not keep to its own experiment. Returns the site's error."""
    new_run()
    request = QueryRequest(model={}, question="statistics", parts=parts)
    content = pack({"a": RequestEncoder(FrozenArrays()).encode(request)})
    content[SETUP] = ConfigRecord({SETUP: RunSetup(start="s", **setup).model_dump_json()})
    own = {"name": "a", "data": str(sites.data["client-0"]), "state": str(sites.root)} | terms
    stamp(message := Message(content, 1, request.kind))
    return unpack(client_app(message, Context(1, 0, own, RecordDict(), {})).content)["a"]


def test_neither_a_spelling_nor_the_agreed_model_gets_past_a_sites_terms(sites):
    plain = {"experiment": Experiment()}
    assert "no method 'CCVR'" in ask_site(sites, {"min-count": 5}, plain, '{"CCVR": {}}')
    nameless = Experiment(model=Model(name=""))
    setup = {"experiment": nameless, "model": tiny_model().spec}
    assert "no model 'helpers:mlp'" in ask_site(sites, {"factories": ""}, setup)


@pytest.mark.exhaustive
def test_compare_on_sites_that_stay_gives_the_simulations_table(sites):
    settings, methods = SETTINGS | {"rounds": 1}, ["fedavg", "lda"]
    reach = {"federation": sites.federation, "address": sites.address, "out": sites.root / "real"}
    sites.join(*NAMES, stay=True)
    real = api.compare(None, settings, methods=methods, **reach)
    twin = api.compare(None, settings, methods=methods, out=sites.root / "twin", engine="inline")
    assert [row["accuracy_mean"] for row in real] == [row["accuracy_mean"] for row in twin]

    sites.configs["client-2"]["data"] = str(sites.data["client-0"])
    notes = []
    later = api.compare(None, settings, methods=["fedprox"], report=notes.append, **reach)
    assert [(row["seeds"], row["failed"]) for row in later] == [(1, 0), (0, 1), (0, 1)]
    assert any("other data at client-2" in note.get("text", "") for note in notes)
