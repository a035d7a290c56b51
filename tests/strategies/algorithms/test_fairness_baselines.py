"""q-FedAvg, AFL and FedHEAL."""

import numpy as np
import pytest
from helpers import aggregate, part, plain_plan, random_examples, tiny_model, train_with
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from torch.nn import functional as F

from fedmeadow.strategies.algorithms.afl import project

MOVES = np.array([[0.1, -0.2], [0.3, 0.1], [-0.1, 0.4]])
LOSSES = np.array([0.5, 1.0, 2.0])


def updates(names="abc", moves=MOVES):
    return {
        name: (np.array(move), {"received-loss": loss, "lr": 0.1, "samples": 1 + 9 * (name == "a")})
        for name, move, loss in zip(names, moves, LOSSES, strict=False)
    }


@pytest.mark.parametrize("name", ["qfedavg", "afl"])
def test_the_loss_is_that_of_the_received_model(name):
    model, examples = tiny_model(), random_examples(12)
    expected = F.cross_entropy(model(examples.inputs), examples.labels).item()
    local, _ = train_with(part(name), model, examples, plain_plan(epochs=9))
    assert local.reported["received-loss"] == pytest.approx(expected)


def test_qfedavg_follows_its_formula_and_at_zero_is_the_unweighted_mean():
    gradients = MOVES / 0.1
    curvature = sum(2 * f * (d @ d) + f**2 / 0.1 for f, d in zip(LOSSES, gradients, strict=True))
    move, _ = aggregate([part("qfedavg", q=2.0)], updates())
    np.testing.assert_allclose(move, LOSSES**2 @ gradients / curvature)
    np.testing.assert_allclose(aggregate([part("qfedavg", q=0.0)], updates())[0], MOVES.mean(0))


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=8), st.floats(0.01, 1))
def test_the_projection_equals_root_finding(values, total):
    values = np.array(values)
    threshold = brentq(lambda t: (values - t).clip(min=0).sum() - total, -10, 10)
    np.testing.assert_allclose(project(values, total), (values - threshold).clip(min=0), atol=1e-9)


def test_afl_moves_weight_to_high_losses_and_stays_on_the_simplex():
    afl = part("afl")
    np.testing.assert_allclose(aggregate([afl], updates())[0], MOVES.mean(0))
    weights = 1 / 3 + 0.1 * (LOSSES - LOSSES.mean())
    np.testing.assert_allclose(aggregate([afl], updates())[0], weights @ MOVES)
    for names in ["ab", "bc", "ca", "ab", "a"] * 20:
        absent = {name: float(w) for name, w in afl.state.items() if name not in names}
        assert np.isfinite(aggregate([afl], updates(names), population=3)[0]).all()
        assert min(afl.state.values()) >= 0
        assert sum(afl.state.values()) == pytest.approx(1)
        assert all(afl.state[name] == weight for name, weight in absent.items())


def test_fedheal_drops_entries_against_a_clients_habit_and_favours_large_moves():
    fedheal = part("fedheal")
    first, _ = aggregate([fedheal], updates("ab", [[3.0, 4, 0], [0, 9, 12]]))
    x = np.array([0.5, 0.5]) + 0.4 * np.array([0.25, 0.75])
    np.testing.assert_allclose(first, x / x.sum() @ [[3, 4, 0], [0, 9, 12]])

    # Both turn in the last coordinate, and b also in the first.
    second, _ = aggregate([fedheal], updates("ab", [[6.0, 8, 1], [5, 10, -1]]))
    x += 0.6 * 0.4 * np.array([0.25, 0.75]) + 0.4 * np.array([0.5, 0.5])
    np.testing.assert_allclose(second, [6, x @ [8, 10] / x.sum(), 0])


def test_fedheal_survives_clients_that_stand_still():
    fedheal = part("fedheal")
    for _ in range(2):
        assert not aggregate([fedheal], updates("ab", np.zeros((2, 3))))[0].any()
