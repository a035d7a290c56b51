"""Which measurements are doubted as they are read."""

import numpy as np
import pytest

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.notices import Notices, Severity
from fedmeadow.common.tasks.labels import Labels
from fedmeadow.common.tasks.regression.targets import Measurements

RNG = np.random.default_rng(0)
AGES = RNG.uniform(20, 80, 200)


def doubts(values):
    notices = Notices()
    labels = Labels("rows", np.array(values).tolist(), "row {}".format, len(values))
    Measurements.read(labels, Data(task="regression"), notices)
    return notices.texts(Severity.DOUBT)


@pytest.mark.parametrize(
    ("usual", "far"),
    [
        (AGES, [999]),
        (AGES, [-999] * 60),
        (AGES, [999, 9999, -999]),
        (AGES, [41_000, 52_000, 63_000, 74_000]),
        (RNG.integers(1, 6, 200), [99]),
    ],
)
def test_values_beyond_a_wide_gap_are_doubted(usual, far):
    [doubt] = doubts([*usual, *far])
    assert doubt.startswith("row 200:")
    assert f"Examples that far: {len(far)}." in doubt


@pytest.mark.parametrize(
    "values",
    [
        AGES,
        RNG.lognormal(8, 1.5, 500),
        RNG.lognormal(8, 1, 500) * (RNG.random(500) < 0.2),
        RNG.poisson(0.3, 500),
        [*AGES, *AGES[:80] + 5000],
        [0] * 99 + [1],
        [7] * 20,
        [1, 2, 999],
    ],
)
def test_long_tails_zeros_and_two_heaps_are_ordinary(values):
    assert doubts(values) == []
