import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedmeadow.common.arrays import shapes_of
from fedmeadow.common.privacy import noise
from fedmeadow.common.privacy.budget import CENTRE, MOMENTS
from fedmeadow.strategies.components.heads.private_head import (
    answer_shapes,
    bounded_sums,
    fit_private_head,
    noisy_answer,
)


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.values()])


@given(
    st.sampled_from([CENTRE, MOMENTS]),
    st.sampled_from([0.0, 1e-40, 1e-3, 1.0, 1e30, np.inf, np.nan]),
    st.integers(1, 9),
    st.integers(0, 99),
)
def test_one_example_moves_an_answer_by_one_at_most(question, scale, width, seed):
    rng = np.random.default_rng(seed)
    features, labels = rng.normal(size=(20, width)), rng.integers(3, size=20)
    features[0] *= scale
    centre = {CENTRE: rng.normal(size=width)}
    with_it = bounded_sums(question, features, labels, 3, centre)
    without = bounded_sums(question, features[1:], labels[1:], 3, centre)
    distance = np.linalg.norm(flat(with_it) - flat(without))
    assert distance <= 1 + 1e-12
    if scale == 1:  # and none of the budget is wasted
        assert distance == pytest.approx(1)
    assert shapes_of(noisy_answer(with_it, 1.0)) == answer_shapes(question, 3, width)


@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_with_little_noise_it_is_lda_at_any_scale(scale, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(noise, "urandom", rng.bytes)
    labels = rng.choice(3, 6000, p=[0.7, 0.2, 0.1])
    mixed = rng.normal(size=(6000, 30)) @ (np.eye(30) + 0.15 * rng.normal(size=(30, 30)))
    features = scale * (5 + mixed + 0.25 * rng.normal(size=(3, 30))[labels])

    def ask(question, centre):
        return noisy_answer(bounded_sums(question, features, labels, 3, centre), 0.01)

    head, drowned, _ = fit_private_head(ask, shrinkage=1e-3)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(features, labels)
    balanced = reference.decision_function(features) - np.log(reference.priors_)
    logits = features @ head["weight"].T + head["bias"]
    assert (logits.argmax(1) == balanced.argmax(1)).mean() > 0.93
    assert np.ptp(logits, axis=1).mean() == pytest.approx(np.ptp(balanced, axis=1).mean(), rel=0.2)
    assert drowned < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_sums_of_mere_noise_give_a_finite_head_and_say_so(seed, monkeypatch):
    monkeypatch.setattr(noise, "urandom", np.random.default_rng(seed).bytes)

    def ask(question, centre):
        return noisy_answer(bounded_sums(question, np.ones((2, 8)), np.arange(2), 3, centre), 50.0)

    head, drowned, _ = fit_private_head(ask, shrinkage=0.1)
    assert np.isfinite(flat(head)).all()
    assert drowned > 0.5
