"""What a fault of a site costs."""

import shutil
import threading

import numpy as np
import pytest
from helpers import assert_same, metrics, quick_run, weights
from machines import wait_until
from threaded_sites import NAMES, SETTINGS, Crash, failures, running_sites

from fedmeadow import api
from fedmeadow.client.worker import release_worker
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.packing import pack, unpack


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    quick_run(out := tmp_path_factory.mktemp("unbroken"), SETTINGS)
    return weights(out)


def once_in_round(number, fault):
    pending = [number]

    def meddle(current, reply):
        if current in pending:
            pending.clear()
            fault(reply)

    return meddle


def crash(_reply):
    raise Crash


def test_a_site_that_restarts_in_mid_round_costs_nothing(sites, unbroken):
    sites.join("client-2", meddle=once_in_round(2, crash))
    sites.join("client-1", "client-0")
    sites.serve({"faults.grace": 60})
    assert "client-2 is back." in sites.notes
    assert_same(weights(sites.out), unbroken)


def test_a_site_that_dies_costs_only_its_own_updates(sites):
    sites.join("client-0", meddle=once_in_round(2, crash), returns=False)
    sites.join("client-1", "client-2")
    summary = sites.serve()
    assert [list(failed) for failed in failures(sites)] == [[], ["client-0"], ["client-0"]]
    assert any("2 of 3 clients answered" in note for note in summary["notes"])


@pytest.mark.usefixtures("unbroken")  # a cold first round could miss the deadline
@pytest.mark.exhaustive
def test_a_late_reply_never_enters_a_later_round(sites, tmp_path_factory):
    next_round = threading.Event()

    def hang(_reply):
        assert next_round.wait(120)

    def hold_the_round_open(_reply):
        next_round.set()
        wait_until(lambda: "client-0 is back." in sites.notes, "client-0's return")

    def refuse(reply):
        reply.content = pack({"client-0": "not now"})

    sites.join("client-0", meddle=once_in_round(2, hang))
    sites.join("client-1", meddle=once_in_round(3, hold_the_round_open))
    sites.join("client-2")
    sites.serve({"faults.deadline": 10})
    assert failures(sites) == [{}, {"client-0": "no reply"}, {}]

    with running_sites(tmp_path_factory.mktemp("twin")) as twin:
        twin.join("client-0", meddle=once_in_round(2, refuse))
        twin.join("client-1", "client-2")
        twin.serve()
    assert_same(weights(sites.out), weights(twin.out))


def test_below_the_quorum_a_run_fails_and_then_resumes(sites, unbroken):
    def refuse(reply):
        reply.content = pack({"client-1": "its disk is full"})

    sites.join("client-1", meddle=once_in_round(3, refuse))
    sites.join("client-0", "client-2")
    with pytest.raises(RunError, match=r"2 of 3 replies to round 3.*client-1.*disk is full"):
        sites.serve({"faults.quorum": 1.0})
    with pytest.raises(InputError, match="ran on real sites"):
        api.run(out=sites.out, resume=True, engine="inline")
    sites.serve({"faults.grace": 60}, resume=True)
    assert_same(weights(sites.out), unbroken)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        (lambda model: {name: array * np.nan for name, array in model.items()}, "NaN"),
        (lambda model: {name: array[:1] for name, array in model.items()}, "shape"),
        (lambda model: model | {"more": np.zeros(1 << 20)}, "far larger"),
    ],
)
@pytest.mark.sampled
def test_a_bad_reply_is_dropped_by_name(sites, arrays, reason):
    def spoil(reply):
        content = unpack(reply.content)["client-1"]
        content[wire.ARRAYS] = wire.to_record(arrays(wire.from_record(content[wire.ARRAYS])))
        reply.content = pack({"client-1": content})

    sites.join("client-1", meddle=once_in_round(1, spoil))
    sites.join("client-0", "client-2")
    sites.serve({"rounds": 2})
    first, second = failures(sites)
    assert reason in first["client-1"]
    assert not second


def test_a_cohort_whose_only_site_is_dead_is_drawn_again(sites):
    dead = []

    def first_to_train_dies(name):
        def meddle(_number, _reply):
            if not dead:
                dead.append(name)
                raise Crash

        return meddle

    for name in NAMES:
        sites.join(name, meddle=first_to_train_dies(name), returns=False)
    sites.serve({"train.fraction": 0.3})
    assert any("Round 1 was drawn again" in note for note in sites.notes)
    assert all(line["clients"] == 1 and line["cohort"] != dead for line in metrics(sites.out))


@pytest.mark.exhaustive
def test_the_only_site_of_a_width_may_die(sites):
    sites.join("client-1", meddle=once_in_round(2, crash), returns=False)
    sites.join("client-0", "client-2")
    summary = sites.serve({"method": "heterofl", "model.name": "convnet", "model.widths": [1, 0.5]})
    assert [client["accuracy"] is None for client in summary["clients"]] == [False, True, False]


def test_a_site_whose_data_changes_is_left_out(sites):
    def change(event):
        if event["event"] == "round" and event["round"] == 1:
            shutil.copy(sites.root / "sites/client-0/train.parquet", sites.root / "sites/client-1")
            release_worker()

    sites.join(*NAMES)
    sites.serve(on=change)
    assert "data has changed" in failures(sites)[1]["client-1"]
