"""A regression's scores, intervals and units, against values that are computed another way."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.regression.scoring import RegressionScoring
from fedmeadow.common.tasks.regression.task import Regression
from fedmeadow.common.tasks.scoring import Outputs

CENTRE = 120.0
SCALE = 15.0
SCORING = RegressionScoring(CENTRE, SCALE)
TASK = Regression(["prediction"])


def patients(rng, count, noise=8.0):
    """Each has one to seven visits, which share most of their target and of their error."""
    groups = np.repeat(np.arange(count), rng.integers(1, 8, count))
    expected = 125 + 12 * rng.normal(size=count)[groups]
    errors = rng.normal(size=count)[groups] + 0.4 * rng.normal(size=len(groups))
    logits = (expected[:, None] - CENTRE) / SCALE
    return Outputs(logits, expected + noise * errors, groups, Decision())


def by_scikit_learn(outputs):
    predictions = outputs.logits[:, 0] * SCALE + CENTRE
    return {
        "r2": metrics.r2_score(outputs.labels, predictions),
        "rmse": metrics.root_mean_squared_error(outputs.labels, predictions),
        "mae": metrics.mean_absolute_error(outputs.labels, predictions),
    }


def ask_sites(sites):
    def ask(question, given):
        answers = [SCORING.ask_here(site)(question, given)["test"] for site in sites]
        return {"test": {name: sum(answer[name] for answer in answers) for name in answers[0]}}

    return ask


def shared(outputs):
    outcomes = SCORING.outcomes(outputs.logits, outputs.labels)
    return SCORING.statistic(SCORING.shareable(outcomes, outputs.groups))


@pytest.mark.parametrize("noise", [0.5, 8.0, 80.0])
def test_the_scores_are_scikit_learns(noise):
    outputs = patients(np.random.default_rng(0), 60, noise)
    assessed = SCORING.assess_here(outputs).describe(Decision())
    expected = by_scikit_learn(outputs)
    assert {key: assessed[key] for key in expected} == pytest.approx(expected)
    assert shared(outputs).scores() == pytest.approx(expected)


def test_the_sums_of_sites_give_the_scores_and_intervals_of_their_union():
    whole = patients(np.random.default_rng(0), 90)
    sites = [whole[whole.groups % 3 == site] for site in range(3)] + [whole[whole.groups < 0]]
    summed = SCORING.assess(ask_sites(sites), ["test"], Decision())["test"]
    np.testing.assert_allclose(summed.table, SCORING.assess_here(whole).table)


def test_intervals_cover_the_truth_when_examples_come_in_groups():
    rng = np.random.default_rng(0)
    truth = np.array([*by_scikit_learn(patients(rng, 200_000)).values()])
    tables = np.array([SCORING.assess_here(patients(rng, 200)).table for _ in range(1000)])
    covered = ((tables[..., 1] <= truth) & (truth <= tables[..., 2])).mean(0)
    assert covered == pytest.approx([0.95] * 3, abs=0.025)


def test_a_gain_has_the_spread_of_a_bootstrap_over_groups():
    rng = np.random.default_rng(0)
    better = patients(rng, 400)
    blurred = better.logits + 0.3 * rng.normal(size=better.logits.shape)
    worse = Outputs(blurred, better.labels, better.groups, Decision())
    members = [np.flatnonzero(better.groups == group) for group in range(400)]

    def difference(rows):
        scores = [[*by_scikit_learn(model[rows]).values()] for model in (better, worse)]
        return np.subtract(*scores)

    draws = [np.concatenate([members[g] for g in rng.integers(400, size=400)]) for _ in range(300)]
    gain, low, high = SCORING.gain(better, worse).T
    assert gain == pytest.approx(difference(np.arange(len(better.labels))))
    spread = np.std([difference(rows) for rows in draws], axis=0)
    assert (high - low) / 2 == pytest.approx(1.96 * spread, rel=0.15)


def test_the_sums_of_one_patient_show_the_target_only_to_a_whole_deviation():
    def sums_of(target):
        logits = np.full((3, 1), (target + 2 - CENTRE) / SCALE)
        outputs = Outputs(logits, np.full(3, target), np.zeros(3, int), Decision())
        return shared(outputs).terms()

    np.testing.assert_allclose(sums_of(129.0), sums_of(141.0))


def test_rounding_at_many_small_sites_leaves_r2_unbiased():
    whole = patients(np.random.default_rng(0), 3000)
    total = SCORING.statistic()
    for site in range(1000):
        total.add(shared(whole[whole.groups // 3 == site]))
    assert total.scores() == pytest.approx(by_scikit_learn(whole), abs=0.01)


def test_one_patient_gives_errors_without_an_interval():
    visits = Outputs(np.zeros((2, 1)), np.array([123.0, 115.0]), np.zeros(2, int), Decision())
    scores = SCORING.assess_here(visits).describe(Decision())
    assert (scores["mae"], scores["intervals"]["mae"]) == (pytest.approx(4), None)


def test_a_mix_is_scored_against_the_variance_of_the_whole():
    whole = patients(np.random.default_rng(0), 90)
    band = whole[whole.labels > 135]
    expected = 1 - by_scikit_learn(band)["rmse"] ** 2 / whole.labels.var()
    score = SCORING.score_of_mix(shared(band).terms(), shared(whole).terms())
    assert score == pytest.approx(expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_undefined_r2_is_none_with_its_reason():
    equal = Outputs(np.zeros((9, 1)), np.full(9, 130.0), np.arange(9), Decision())
    scores = SCORING.assess_here(equal).describe(Decision())
    assert (scores["r2"], scores["rmse"]) == (None, pytest.approx(10))
    assert scores["undefined"] == {"r2": "all examples have the same target"}
    assert "fewer than 5" in SCORING.assess_here(equal[:3]).describe(Decision())["undefined"]["r2"]


@pytest.mark.parametrize(
    "sums",
    [[2.5, 1, 1, 0, 1], [4, -1, 0, 0, 1], [4, 1, 9, 0, 1], [0, 0, 0, 1, 1], [4, np.nan, 1, 0, 1]],
)
def test_impossible_sums_are_refused(sums):
    with pytest.raises(ValueError, match=r"whole numbers|its sums"):
        SCORING.from_compact(np.array(sums, float))


@given(st.integers(-9, 14), st.floats(-50, 50), st.integers(0, 99))
def test_the_units_are_the_pooled_mean_and_deviation_at_any_magnitude(power, shift, seed):
    targets = np.float32((shift + np.random.default_rng(seed).normal(size=60)) * 10.0**power)
    sums = [TASK.unit_sums(site, np.arange(20)) for site in np.split(targets, 3)]
    assert np.abs(sums).max() < 2**36
    centre, scale = TASK.units_from(sum(sums))
    exact = targets.astype(np.float64)
    assert scale == pytest.approx(exact.std(), rel=0.006, abs=0)
    assert abs(centre - exact.mean()) < 0.006 * scale


def test_a_client_of_four_patients_says_nothing_of_its_targets():
    sums = TASK.unit_sums(np.arange(40.0), np.arange(40) % 4)
    assert not sums.any()
    with pytest.raises(InputError, match="No client has 5"):
        TASK.units_from(sums)


def test_a_constant_target_is_refused():
    with pytest.raises(InputError, match=r"is 3\.3 throughout"):
        TASK.units_from(TASK.unit_sums(np.full(9, 3.3, np.float32), np.arange(9)))
