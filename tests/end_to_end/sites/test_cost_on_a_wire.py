"""A summary's `cost` against the bytes that a relay counts between the server and its sites."""

import pytest
from helpers import metrics, quick_run
from outside import TopK, install
from relay import Relay
from threaded_sites import NAMES, SETTINGS

from fedmeadow.common.text import size_in_words

HEAD_ONLY = {"model.name": "convnet", "model.tune": "head", "data.limit": 300}
BUDGET = {"privacy.epsilon": 8, "data.classes": list("0123456789")}
CASES = {
    "lda": {"method": "lda", "rounds": 0},
    "fedbn": {"method": "fedbn", "model.name": "convnet"},
    "topk": {"method": "topk", "model.name": "convnet"},
    "local": {"method": "local", "model.name": "convnet", "rounds": 1},
    "secure": {"method": "fedavg", "privacy.secure": True},
    "frozen": {"method": "fedavg+lda"} | HEAD_ONLY,
    "partial": {"method": "scaffold", "train.fraction": 0.67, "rounds": 6},
    "budget": {"method": "fedavg", "model.name": "convnet", "rounds": 1} | BUDGET,
}


def check_cost(sites, changes):
    with Relay(sites.address) as relay:
        sites.routes = dict.fromkeys(NAMES, relay.address)
        sites.join(*NAMES)
        real = sites.serve(changes)["cost"]
    simulated = quick_run(sites.root / "twin", SETTINGS | changes)["cost"]
    for key in ("bytes_up", "bytes_down"):
        assert real[key] == pytest.approx(getattr(relay, key), rel=0.05)
        assert simulated[key] == pytest.approx(getattr(relay, key), rel=0.05)
        for name, phase in real["phases"].items():
            assert simulated["phases"][name][key] == pytest.approx(phase[key], rel=0.1), name
        in_rounds = real["phases"].get("rounds", {key: 0})[key]
        assert sum(line[key] for line in metrics(sites.out)) == in_rounds
    return real


def test_the_cost_of_rounds_and_a_finish_is_what_crosses_the_wire(sites):
    cost = check_cost(sites, {"method": "fedavg+ccvr"})
    assert list(cost["phases"]) == ["start", "rounds", "evaluation", "ccvr", "release"]
    phases = cost["phases"].values()
    assert cost["seconds"] == pytest.approx(sum(phase["seconds"] for phase in phases))
    assert all(phase["seconds"] > 0 and phase["peak_memory_bytes"] > 1e8 for phase in phases)
    report = (sites.out / "report.html").read_text()
    assert size_in_words(cost["phases"]["ccvr"]["bytes_up"]) in report.partition("<h2>Cost")[2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_so_is_that_of_other_runs(sites, monkeypatch, case):
    install(monkeypatch, TopK)
    check_cost(sites, CASES[case])
