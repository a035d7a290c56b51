"""How measurements are read, and which are doubted."""

import numpy as np
import pytest

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices, Severity
from fedmeadow.common.tasks.labels import Labels
from fedmeadow.common.tasks.regression.targets import Measurements

RNG = np.random.default_rng(0)
AGES = RNG.uniform(20, 80, 200)


def read(cells, notices):
    labels = Labels("rows", np.array(cells).tolist(), "row {}".format, len(cells))
    return Measurements.read(labels, Data(task="regression"), notices).values.tolist()


def doubts(values):
    notices = Notices()
    read(values, notices)
    return notices.texts(Severity.DOUBT)


@pytest.mark.parametrize(
    ("usual", "far"),
    [
        (AGES, [999]),
        (AGES, [-999] * 60),
        (AGES, [999, 9999, -999]),
        (AGES, AGES[:100] * 365),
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
        [*[0] * 300, 0.001, *AGES],
        RNG.poisson(0.3, 500),
        [*AGES, *AGES[:80] + 200],
        [0] * 99 + [1],
        [7] * 20,
        [1, 2, 999],
    ],
)
def test_long_tails_zeros_and_two_heaps_are_ordinary(values):
    assert doubts(values) == []


@pytest.mark.parametrize(
    "cells",
    [["4,446.50", "1,234", "-1,000,000", "7.25"], ["4.446,50", "1.234", "-1.000.000", "7,25"]],
)
def test_a_spreadsheets_marks_between_thousands_are_read(cells):
    assert read(cells, Notices()) == [4446.5, 1234, -1_000_000, 7.25]


@pytest.mark.parametrize("other", ["7,25", "4.446,50", "12,34.5"])
def test_a_cell_that_contradicts_those_marks_is_refused(other):
    with pytest.raises(InputError, match="row 1"):
        read(["4,446.50", other], Notices())


@pytest.mark.parametrize("cell", ["7 015,23", "7\u202f015,230", "7\u00a0015.23", "7'015.23"])
def test_spaces_may_stand_between_thousands(cell):
    assert read([cell, "12"], Notices()) == pytest.approx([7015.23, 12])
