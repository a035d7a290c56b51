import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from fedmeadow.common.errors import InputError, PrivacyError
from fedmeadow.common.privacy.accountant import Gaussian, single_noise_multiplier
from fedmeadow.common.privacy.budget import CENTRE, ROUND, Budget
from fedmeadow.common.privacy.ledger import LEDGER_FILE, PrivacyLedger
from fedmeadow.common.privacy.noise import with_noise

BUDGET = Budget(epsilon=1.0, delta=1e-5, unit="client", turns=2, heads=0, head_share=0.0)


def spend(folder, request, run="a", budget=BUDGET, keep=True, limit=np.inf, each=None, kind=ROUND):
    """A new ledger each time, as a new process has."""

    def make():
        return {"w": with_noise(np.zeros(4), 1.0)}

    ledger = PrivacyLedger(folder, run, budget, limit)
    return ledger.spend(kind, each or budget.round(), request, make, keep and folder)["w"].tolist()


def spent(folder):
    return PrivacyLedger(folder, "a", BUDGET).account().epsilon


def test_a_repeated_request_gets_the_same_answer_for_nothing(tmp_path):
    first = spend(tmp_path, "round 1")
    after_one = spent(tmp_path)
    assert spend(tmp_path, "round 1") == first
    assert 0.6 < spent(tmp_path) == after_one < 0.75
    last = spend(tmp_path, "round 2")
    assert spend(tmp_path, "round 2") == last != first
    assert spent(tmp_path) == pytest.approx(1, abs=1e-3)
    for request in ("round 3", "round 1"):
        with pytest.raises(PrivacyError, match="budget for rounds is spent"):
            spend(tmp_path, request)


def test_an_answer_that_is_not_kept_costs_each_time(tmp_path):
    assert spend(tmp_path, "round 1", keep=None) != spend(tmp_path, "round 1", keep=None)
    with pytest.raises(PrivacyError, match="spent"):
        spend(tmp_path, "round 1", keep=None)


def test_a_failure_before_the_answer_costs_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        PrivacyLedger(tmp_path, "a", BUDGET).spend(ROUND, BUDGET.round(), "", lambda: 1 / 0, None)
    assert spent(tmp_path) == 0


def test_a_run_keeps_the_plan_that_it_began_with(tmp_path):
    spend(tmp_path, "round 1")
    for change in ({"turns": 5}, {"epsilon": 2.0}, {"unit": "example"}, {"delta": 0.1}):
        with pytest.raises(PrivacyError, match="laid out when this run began"):
            spend(tmp_path, "round 2", budget=BUDGET.model_copy(update=change))
    with pytest.raises(PrivacyError, match="batches or the epochs"):
        spend(tmp_path, "round 2", each=Gaussian(5.0, steps=3))
    with pytest.raises(PrivacyError, match="heads is spent: it allows 0"):
        spend(tmp_path, "a question", kind=CENTRE)


def test_a_limit_holds_for_all_runs_together(tmp_path):
    budget = BUDGET.model_copy(update={"unit": "example"})
    for run in ("a", "b", "a"):
        spend(tmp_path, "round 1", run, budget, limit=2.5)
    with pytest.raises(PrivacyError, match=r"allows 2\.5 in all, and its earlier runs took 2\."):
        spend(tmp_path, "round 1", "c", budget, limit=2.5)


def test_a_limit_is_charged_what_a_client_s_budget_means_for_one_example(tmp_path):
    """One example can move the update by twice the clip. Balle and Wang (2018) give the delta."""
    shift = 2 / single_noise_multiplier(1.0, 1e-5)

    def delta(epsilon):
        tails = norm.cdf([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
        return tails[0] - np.exp(epsilon) * tails[1]

    cost = brentq(lambda epsilon: delta(epsilon) - 1e-5, 1, 10)
    with pytest.raises(PrivacyError, match=r"which is 2\.15\d* for one of its examples"):
        spend(tmp_path, "round 1", limit=cost - 0.001)
    spend(tmp_path, "round 1", limit=cost + 0.001)
    with pytest.raises(PrivacyError, match=r"earlier runs took 2\.15"):
        spend(tmp_path, "round 1", "b", limit=2 * cost - 0.001)


@pytest.mark.parametrize("content", [b"", b"{}", b'{"format": 1, "runs": {"a": 3}}', b"\xff"])
def test_a_damaged_ledger_is_never_a_fresh_one(tmp_path, content):
    spend(tmp_path, "round 1")
    (tmp_path / LEDGER_FILE).write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        spend(tmp_path, "round 2")
