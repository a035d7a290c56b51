"""Epsilon against Opacus's accountants and against the Gaussian mechanism's own formula."""

import math

import numpy as np
import pytest
from helpers import QUICK
from opacus.accountants import PRVAccountant
from scipy import stats

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.privacy import noise
from fedmeadow.common.privacy.accountant import Gaussian, epsilon_of, noise_multiplier
from fedmeadow.common.privacy.budget import CENTRE, MOMENTS, Budget, noise_share
from fedmeadow.strategies.experiment import make_experiment


def by_opacus(mechanisms, delta, error=0.01):
    """An upper bound that is at most twice `error` too high."""
    accountant = PRVAccountant()
    accountant.history = [(one.noise_multiplier, one.rate, one.steps) for one in mechanisms]
    with np.errstate(divide="ignore"):
        return accountant.get_epsilon(delta, eps_error=error)


def budget_of(changes):
    private = {"method": "fedavg", "privacy.epsilon": 2.0}
    return Budget.of(make_experiment(read_tables(None, QUICK | private | changes)))


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    ("epsilon", "delta", "steps", "rate"),
    [(1.0, 1e-5, 600, 1 / 40), (8.0, 1e-5, 45, 1 / 3), (0.5, 1e-8, 100, 0.1), (3.0, 1e-5, 20, 1.0)],
)
def test_the_noise_spends_the_budget_by_a_second_accountant(epsilon, delta, steps, rate):
    used = [Gaussian(noise_multiplier(epsilon, delta, steps, rate), steps, rate)]
    assert epsilon * 0.998 < epsilon_of(used, delta) <= epsilon
    assert by_opacus(used, delta) - 0.01 == pytest.approx(epsilon, abs=0.01)


@pytest.mark.parametrize("epsilon", [0.05, 1.0, 20.0])
def test_one_sum_meets_the_formula_of_balle_and_wang(epsilon):
    shift = 1 / noise_multiplier(epsilon, 1e-5, 1, 1.0)
    above, below = (stats.norm.cdf(sign * shift / 2 - epsilon / shift) for sign in (1, -1))
    assert 0.98e-5 < above - math.exp(epsilon) * below <= 1e-5


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    ("changes", "turns", "heads"),
    [
        ({"rounds": 0, "method": "lda", "model.head": "lda"}, 0, 1),
        ({"rounds": 10, "train.fraction": 0.25}, 3, 0),
        ({"method": "fedavg+lda", "model.head": "lda", "privacy.head-share": 0.3}, 3, 2),
    ],
)
@pytest.mark.parametrize("batches", [1, 7])
def test_all_that_a_run_plans_adds_up_to_its_epsilon(changes, turns, heads, batches):
    budget = budget_of(changes)
    assert (budget.turns, budget.heads) == (turns, heads)
    used = [budget.question(name).repeated(heads) for name in (CENTRE, MOMENTS) if heads]
    used += [budget.round(batches, epochs=2).repeated(turns)] if turns else []
    assert by_opacus(used, 1e-5) - 0.01 == pytest.approx(2.0, abs=0.01)


@pytest.mark.parametrize("summed", [2, 3, 6, 100])
def test_the_other_clients_of_the_smallest_sum_add_the_whole_noise(summed):
    assert (summed - 1) * noise_share(summed) ** 2 == pytest.approx(1)
    assert noise_share(1) == 1


def test_noise_is_gaussian_and_no_seed_repeats_it():
    def draw():
        np.random.seed(0)
        return noise.with_noise(np.full((200, 500), 3.0), 2.0)

    first, second = draw(), draw()
    assert first.dtype == np.float32
    assert stats.kstest(first.ravel(), stats.norm(3, 2).cdf).pvalue > 1e-7
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


def test_each_example_is_drawn_by_itself():
    sizes = [len(noise.poisson_sample(100, 0.2)) for _ in range(4000)]
    assert np.mean(sizes) == pytest.approx(20, abs=0.4)
    assert np.var(sizes) == pytest.approx(16, abs=2.2)
