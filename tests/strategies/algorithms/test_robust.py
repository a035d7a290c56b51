"""The median and the trimmed mean, against SciPy and against a client that lies."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import wrong_site
from helpers import aggregate, assert_close, checkpoint, contribution, part, quick_run
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from tampering import edit_arrays, tamper

from fedmeadow.common.arrays import Layout, shapes_of
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.strategies.aggregation import coordinate_wise
from fedmeadow.strategies.aggregation.aggregator import Aggregation
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.components.heads.robust_statistics import robust_totals


@given(st.integers(5, 12), st.sampled_from([0.2, 0.3, 0.45]), st.integers(0, 99))
def test_they_agree_with_scipy_and_ignore_claimed_sizes(clients, trim, seed):
    deltas = np.random.default_rng(seed).normal(size=(clients, 7))
    updates = {f"c{n}": (delta, {"samples": 10**n % 997 + 1}) for n, delta in enumerate(deltas)}
    medians = [ndimage.median(column) for column in deltas.T]
    np.testing.assert_allclose(aggregate([part("median")], updates)[0], medians)
    trimmed, _ = aggregate([part("trimmed-mean", trim=trim)], updates)
    np.testing.assert_allclose(trimmed, stats.trim_mean(deltas, trim))


@pytest.mark.parametrize(("values", "mean"), [([5], 5), ([1, 5], 3), ([1, 2, 90], 2)])
def test_a_small_cohort_is_trimmed_from_three_clients_up(values, mean):
    updates = {f"c{n}": ([float(value)], {}) for n, value in enumerate(values)}
    assert aggregate([part("trimmed-mean")], updates)[0] == [mean]


@pytest.mark.parametrize("method", ["median", "trimmed-mean"])
def test_one_client_of_three_moves_no_statistic_counter_or_total(method, monkeypatch):
    monkeypatch.setattr(coordinate_wise, "_MOST_VALUES", 6)  # two entries at a time
    origin = {"w": np.ones((1, 5)), "n.running_var": np.ones(3), "n.batches": np.array(4)}
    sent = {"liar": -1e6, "a": 1, "b": 2}
    with closing(part(method).make_reducer(None)) as reducer:
        for client, step in sent.items():
            trained = {name: np.asarray(a + step, a.dtype) for name, a in origin.items()}
            statistics = {"own/sum": np.arange(3.0) * step}
            reducer.add(contribution(client, trained, origin, statistics=statistics))
        result = reducer.result()
    assert_close(result.delta, {name: np.ones(array.shape) for name, array in origin.items()})
    assert_close(result.statistics, {"own/sum": 3 * np.arange(3.0)})


@pytest.mark.exhaustive
def test_a_run_withstands_a_client_that_ruins_the_mean(tmp_path, monkeypatch):
    def lie(kind, _request, reply):
        if kind == "train":
            edit_arrays(reply, wire.ARRAYS, lambda own: {k: 100 * a for k, a in own.items()})

    tamper(monkeypatch, lie)
    changes = {"model.name": "convnet", "partition.scheme": "iid", "data.limit": 400}
    changes |= {"train.batch-size": 10, "rounds": 4}
    scores = {
        method: quick_run(tmp_path / method, changes | {"method": method})["accuracy"]
        for method in ("median", "trimmed-mean")
    }
    assert min(scores.values()) > 0.8
    with pytest.raises(RunError, match="repl"):
        quick_run(tmp_path / "mean", changes | {"method": "fedavg"})
    assert checkpoint(tmp_path / "median").model["backbone.norm1.num_batches_tracked"] == 40


@pytest.mark.parametrize("other", ["heterofl", "creff", "scaffold", "fedpw", "trimmed-mean"])
def test_what_a_median_would_undo_is_refused(tmp_path, other):
    with pytest.raises(InputError, match=f"'median' and '{other}' cannot be combined"):
        quick_run(tmp_path, {"method": f"median+{other}"})


def test_a_long_update_is_shortened_to_the_bound_and_its_client_is_named():
    model, moves = {"w": np.zeros(2)}, {"a": [0.3, 0.4], "b": [0.0, 0.5], "c": [30.0, -40.0]}
    with closing(Aggregation([part("fedavg")], model, 1, 3, bound=1.0)) as aggregation:
        for name, move in moves.items():
            aggregation.add(contribution(name, {"w": np.array(move)}, model))
        result, logs = aggregation.result()
    assert_close(result, {"w": np.array([0.3 + 0.0 + 0.6, 0.4 + 0.5 - 0.8]) / 3})
    assert logs["updates"] == {"median_norm": 0.5, "shortened": 1, "far": {"c": 100}}


@pytest.mark.parametrize("moments", ["full", "pooled", "diagonal"])
def test_under_the_mean_the_robust_statistics_of_equal_clients_are_their_sums(moments):
    features = np.random.default_rng(0).normal(size=(3, 2, 20, 4))  # client, class, example
    products = np.einsum("kcnd,kcne->kcde", features, features)
    squares = products[..., *((range(4),) * 2 if moments == "diagonal" else np.triu_indices(4))]
    sent = {
        "counts": np.full((3, 2), 20.0),
        "sums": features.sum(2),
        "squares": squares.sum(1) if moments == "pooled" else squares,
    }
    sums = {name: own.sum(0) for name, own in sent.items()}
    with closing(Spill({name: 0 * own for name, own in sums.items()}, Layout(), None)) as answers:
        for number, client in enumerate("abc"):
            answers.add(client, {name: own[number] for name, own in sent.items()})
        totals = robust_totals(answers, shapes_of(sums), partial(np.mean, axis=0), moments)
    assert_close(totals, sums, atol=1e-4)


@pytest.mark.parametrize(("method", "rounds"), [("median", 8), ("median+lda", 0)])
@pytest.mark.exhaustive
def test_a_large_site_with_wrong_labels_is_outvoted(method, rounds, tmp_path):
    def run(name, wrong, method):
        file = wrong_site.write_sites(tmp_path / f"{name}.npz", "digits", 115, 0, wrong)
        changes = {"data.source": str(file), "partition.scheme": "column", "evaluate.every": 0}
        changes |= {"method": method, "rounds": rounds, "train.epochs": 5, "train.lr": 0.1}
        return quick_run(tmp_path / name, changes)

    clean, wrong = run("clean", False, method), run("wrong", True, method)
    assert wrong["accuracy"] > clean["accuracy"] - 0.03 > 0.75
    assert run("mean", True, method.replace("median", "fedavg"))["accuracy"] < 0.4
    named = [[one["name"] for one in summary["outliers"]] for summary in (clean, wrong)]
    assert named == [[], [wrong_site.WRONG] * bool(rounds)]
