import numpy as np
import pytest
from flwr.common import bytes_to_ndarray
from helpers import assert_close, quick_run, weights
from hypothesis import given
from hypothesis import strategies as st

from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.privacy.secure_encoding import (
    LARGEST_DIGIT,
    RESOLUTION,
    from_digits,
    to_digits,
)
from fedmeadow.common.protocol.messages import QueryReply
from fedmeadow.strategies.rounds import queries, secure_sum


@given(st.lists(st.floats(-1e8, 1e8), min_size=1, max_size=20))
def test_sums_of_digits_are_sums_of_values(values):
    digits = [to_digits({"x": np.array([value])}) for value in values]
    assert np.abs(digits).max() <= LARGEST_DIGIT
    [total] = from_digits(sum(digits), {"x": (1,)})["x"]
    assert total == pytest.approx(sum(values), abs=len(values) * RESOLUTION, rel=1e-15)


@pytest.mark.parametrize("value", [2.0**40, np.nan, -np.inf])
def test_what_does_not_fit_is_refused_not_clipped(value):
    with pytest.raises(ValueError, match="too large"):
        to_digits({"x": np.array([1.0, value])})


def answers(monkeypatch, failing=()):
    """Large answers in place of the true ones. Returns them by client, and the server's totals."""
    given, totals, true_answer = {}, [], MeadowClient.answer

    def answer(client, *arguments):
        if (name := client._data.name) in failing:
            raise OSError("no disk")
        rng = np.random.default_rng(len(given))
        given[name] = {
            key: np.full(a.shape, 5000.0) if "counts" in key else rng.normal(1e4, 10, a.shape)
            for key, a in true_answer(client, *arguments).answer.items()
        }
        return QueryReply(given[name])

    def stop_at_the_total(*arguments):
        totals.append(from_digits(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(MeadowClient, "answer", answer)
    monkeypatch.setattr(queries, "from_digits", stop_at_the_total)
    return given, totals


@pytest.mark.parametrize(("clients", "failing"), [(2, []), (5, ["client-3"]), (12, [])])
def test_the_server_gets_the_plain_total_and_no_single_answer(
    tmp_path, monkeypatch, clients, failing
):
    given, totals = answers(monkeypatch, failing)
    seen, fits = [], secure_sum._Relay._fits

    def watch(relay, content):
        assert not content.array_records or not any(content.array_records.values())
        seen.append(bytes_to_ndarray(content["secaggplus_configs"]["masked_params"][1]))
        return fits(relay, content)

    monkeypatch.setattr(secure_sum._Relay, "_fits", watch)
    changes = {"method": "lda", "lda.secure": True, "rounds": 0, "partition.clients": clients}
    with pytest.raises(KeyboardInterrupt):
        quick_run(tmp_path, changes)
    assert len(given) == len(seen) == clients - len(failing)
    plain = {key: sum(one[key] for one in given.values()) for key in totals[0]}
    assert_close(totals[0], plain, atol=clients * RESOLUTION / 2)
    for masked in seen:  # spread over the whole modulus, where digits span a thousandth of it
        assert masked.mean() / 2**32 == pytest.approx(0.5, abs=0.05)


def test_too_many_dropouts_fail_the_sum_by_name(tmp_path, monkeypatch):
    answers(monkeypatch, failing=["client-0", "client-1", "client-2"])
    with pytest.raises(RunError, match=r"Too few clients.*client-0.*no disk"):
        quick_run(tmp_path, {"method": "lda", "lda.secure": True, "rounds": 0})


@pytest.mark.parametrize("finish", ["ccvr", "lda"])
def test_a_secure_finish_releases_the_plain_one_and_leaves_no_keys(tmp_path, finish):
    for secure in (False, True):
        quick_run(tmp_path / str(secure), {"method": finish, f"{finish}.secure": secure})
    assert_close(weights(tmp_path / "True"), weights(tmp_path / "False"), atol=1e-3)
    assert not list(tmp_path.rglob("secure-sum*"))


def test_one_client_has_nobody_to_hide_among(tmp_path):
    with pytest.raises(InputError, match="2 to 1,023 clients"):
        quick_run(tmp_path, {"ccvr.secure": True, "partition.clients": 1})
