import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from helpers import assert_same, metrics, quick_run, tiny_model, weights
from hypothesis import given
from hypothesis import strategies as st

from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.packing import pack, unpack
from fedmeadow.server.grids import packing, simulated


def test_a_pack_holds_one_array_and_a_shared_model_once():
    model = tiny_model("convnet").arrays()
    shared = wire.to_record(model)
    parcels = {
        "a/b": RecordDict({"arrays": shared, "config": ConfigRecord({"key": b"\x00"})}),
        "c": RecordDict({"arrays": shared, "metrics": MetricRecord({"n": 3})}),
        "d": "it broke",
    }
    packed = pack(parcels)
    assert [len(record) for record in packed.array_records.values()] == [1]
    assert wire.array_bytes(packed) == wire.array_bytes(parcels["c"])
    back = unpack(packed)
    assert (back["a/b"]["config"]["key"], back["c"]["metrics"]["n"]) == (b"\x00", 3)
    assert back["d"] == "it broke"
    assert_same(wire.from_record(back["c"]["arrays"]), model)


@given(st.lists(st.integers(1, 1000), min_size=4, max_size=40), st.integers(1, 4))
def test_packs_are_even_to_within_one_client(costs, count):
    packs = simulated.balance(dict(enumerate(costs)), count, room=len(costs))
    assert sorted(np.concatenate(packs)) == list(range(len(costs)))
    assert np.ptp([sum(costs[client] for client in one) for one in packs]) <= max(costs)


def test_small_packs_bound_memory_and_change_nothing(tmp_path, monkeypatch):
    quick_run(tmp_path / "whole", {"method": "fednova"})
    sizes = []
    monkeypatch.setattr(simulated, "PACK_BYTES", metrics(tmp_path / "whole")[0]["bytes_up"] // 2)
    monkeypatch.setattr(packing, "unpack", lambda p: sizes.append(len(unpack(p))) or unpack(p))
    quick_run(tmp_path / "split", {"method": "fednova"})
    assert sizes[:2] == [2, 2]
    assert_same(weights(tmp_path / "whole"), weights(tmp_path / "split"))


@pytest.mark.parametrize(
    "array", [np.array(3), np.zeros((0, 4)), np.arange(6.0).reshape(2, 3).T, np.ones(5, ">f4")]
)
def test_a_view_of_a_record_reads_like_a_copy(array):
    record = wire.to_record({"a": array})
    assert_same(wire.view_record(record), wire.from_record(record))
