from fractions import Fraction

import numpy as np
import pytest
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

from fedmeadow.common.seeds import derive_seed, seeds_by_name
from fedmeadow.common.sums import ExactSum

terms = st.lists(st.tuples(st.floats(-1e9, 1e9), st.integers(1, 10**6)), min_size=1, max_size=12)


def total(pairs):
    exact = ExactSum()
    for value, weight in pairs:
        exact.add({"x": np.array([value, value * 1e-9]), "scalar": np.array(value)}, weight)
    return exact.total()


@given(terms, st.randoms())
def test_order_does_not_change_a_bit(pairs, random):
    assert_same(total(pairs), total(random.sample(pairs, len(pairs))))


@given(terms)
def test_equals_rational_arithmetic(pairs):
    expected = float(sum(Fraction(value * weight) for value, weight in pairs))
    assert total(pairs)["x"][0] == pytest.approx(expected, rel=1e-15, abs=len(pairs) * 2.0**-32)


@pytest.mark.parametrize("bad", [1e16, np.nan, -np.inf])
def test_a_term_out_of_range_is_refused_whole(bad):
    exact = ExactSum()
    exact.add({"a": np.ones(1), "b": np.ones(1)})
    with pytest.raises(ValueError, match="'b' holds values too large"):
        exact.add({"a": np.ones(1), "b": np.array([bad])})
    assert exact.total() == {"a": 1, "b": 1}


@given(terms, st.integers(0, 12))
def test_sums_made_apart_merge_to_the_same_bits(pairs, cut):
    halves = ExactSum(), ExactSum()
    for place, (value, weight) in enumerate(pairs):
        terms = {"x": np.array([value, value * 1e-9]), "scalar": np.array(value)}
        halves[place < cut].add(terms, weight)
    halves[0].merge(halves[1].words())
    assert_same(halves[0].total(), total(pairs))


def test_an_array_of_several_blocks_is_summed_like_a_small_one():
    old, new = np.random.default_rng(0).normal(size=(2, 300, 400)).astype(np.float32)
    new[250, 7] = 1e6
    exact = ExactSum()
    exact.add_difference("w", new, old, 50)
    expected = 50 * (new.astype(float) - old)
    np.testing.assert_allclose(exact.total()["w"], expected, atol=2.0**-32, rtol=1e-15)


@given(st.text(), st.integers(0, 2**40))
def test_the_quick_lottery_draws_the_same_seeds(name, seed):
    assert seeds_by_name(seed, "cohort", 3)(name) == derive_seed(seed, "cohort", 3, name)
