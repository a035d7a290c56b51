from fractions import Fraction

import numpy as np
import pytest
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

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
