"""The hooks that decide what travels, with the guide's top-k as the encoding."""

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    contribution,
    interrupted,
    metrics,
    quick_run,
    random_examples,
    tiny_model,
    train_with,
    weights,
)
from outside import TopK, install

from fedmeadow.api import InputError
from fedmeadow.common.errors import RunError
from fedmeadow.methods import Declaration, Part, Slot
from fedmeadow.strategies.contract.encoding import decoded, encoded

ORIGIN = {"a": np.zeros((2, 3), np.float32), "b": np.ones(4, np.float32)}


class PrivateTopK(TopK):
    name = "private-topk"
    declares = Declaration(private_under=("example", "client"))


class FedPer(Part):
    name = "fedper"
    slots = frozenset({Slot.PERSONAL})
    keeps_state = True

    def keeps_local(self, names):
        return [name for name in names if name.startswith("head.")]


class Unclaimed(Part):
    name = "unclaimed"

    def encode(self, delta, local):
        return delta


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    install(monkeypatch, TopK, PrivateTopK, FedPer, Unclaimed)


@pytest.fixture
def local():
    return train_with(Part(), tiny_model(), random_examples(2))[0]


def flat(arrays):
    return np.concatenate([np.ravel(arrays[name]) for name in ORIGIN])


def test_top_k_sends_the_largest_entries_and_loses_nothing_over_the_rounds(local):
    method = TopK(TopK.Options(share=0.3))
    rng = np.random.default_rng(0)
    owed = np.zeros(10)
    for _ in range(4):
        trained = {k: a + rng.normal(size=a.shape).astype(np.float32) for k, a in ORIGIN.items()}
        owed += flat(trained) - flat(ORIGIN)
        rest, arrays = encoded(method, contribution("a", trained, ORIGIN), local)
        assert not rest.delta.trained
        expected = np.where(np.abs(owed) >= sorted(np.abs(owed))[-3], owed, 0)
        np.testing.assert_allclose(flat(decoded([method], rest, arrays).delta), expected, atol=1e-6)
        owed -= expected
    np.testing.assert_allclose(local.private["error"], owed, atol=1e-6)


def test_an_encoding_does_not_hide_that_training_diverged(local):
    trained = ORIGIN | {"b": np.full(4, np.nan, np.float32)}
    with pytest.raises(RunError, match="'b' holds NaN"):
        encoded(TopK(), contribution("a", trained, ORIGIN), local)


@pytest.mark.parametrize(
    ("places", "values", "reason"),
    [
        (np.uint32([10]), [1.0], "do not fit"),
        (np.int32([-1]), [1.0], "do not fit"),
        (np.uint32([1, 2]), [1.0], "do not fit"),
        (np.uint32([1]), [np.inf], "NaN or infinity"),
        (np.uint32([1]), ["1"], "not numbers"),
    ],
)
def test_what_no_encoding_gives_is_refused(places, values, reason):
    with pytest.raises(ValueError, match=reason):
        decoded(
            [TopK()], contribution("a", {}, ORIGIN), {"places": places, "values": np.array(values)}
        )


def test_all_entries_are_fedavg_and_few_are_counted_as_few(tmp_path):
    quick_run(tmp_path / "fedavg", {"method": "fedavg"})
    quick_run(tmp_path / "all", {"method": "topk", "topk.share": 1})
    assert_close(weights(tmp_path / "all"), weights(tmp_path / "fedavg"))
    few = {"method": "topk", "topk.share": 0.05, "evaluate.every": 0}
    summary = quick_run(tmp_path / "few", few)
    line = metrics(tmp_path / "few")[0]
    entries = 0.05 * sum(array.size for array in weights(tmp_path / "few").values())
    assert 0 < line["bytes_up"] / 4 - 8 * entries < 800
    assert line["reported"]["error_norm"] > 0
    assert quick_run(interrupted(tmp_path / "cut", few, 2), few, resume=True) == summary
    assert_same(weights(tmp_path / "cut"), weights(tmp_path / "few"))


def test_local_arrays_travel_once_and_never_come_back_also_in_a_secure_sum(tmp_path):
    summary = quick_run(tmp_path / "plain", {"method": "fedper"})
    assert summary["accuracy"] is None
    assert summary["personal_accuracy"] > 0.5
    first, second, _ = metrics(tmp_path / "plain")
    model = weights(tmp_path / "plain")
    head = model["head.weight"].nbytes + model["head.bias"].nbytes
    backbone = sum(array.nbytes for array in model.values()) - head
    assert 0 < (first["bytes_down"] - second["bytes_down"]) / 4 - head < 500
    assert 0 < second["bytes_up"] / 4 - backbone < head
    quick_run(tmp_path / "secure", {"method": "fedper", "privacy.secure": True})
    assert_close(weights(tmp_path / "secure"), model, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"method": "topk", "privacy.secure": True}, "must be decoded by itself"),
        ({"method": "private-topk", "privacy.epsilon": 1}, "before its noise"),
        ({"method": "topk+local"}, "no update to encode"),
        ({"method": "fedper+ccvr"}, "keep arrays to themselves that 'ccvr' needs"),
        ({"method": "unclaimed"}, "add Slot.ENCODING"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(tmp_path, changes, reason):
    with pytest.raises(InputError, match=reason):
        quick_run(tmp_path, changes)
