"""A site's figures are true within their bounds, and single out no few patients."""

from collections import Counter, defaultdict
from itertools import product

import numpy as np
import pytest

from fedmeadow.common.cohort.figures import Moments
from fedmeadow.common.cohort.rounding import Rounding
from fedmeadow.common.privacy.set_union import UnionTable, count_by_length


def site(rows, fewest=5, patients=None):
    patients = np.arange(rows) if patients is None else patients
    return Rounding(patients, fewest, patients % 5 != 0)


@pytest.mark.parametrize("fewest", [5, 10])
def test_every_count_lies_within_its_bounds_and_is_suppressed_below_the_floor(fewest):
    rng = np.random.default_rng(fewest)
    for _ in range(150):
        people = int(rng.integers(2 * fewest, 150))
        patients = np.repeat(np.arange(people), rng.integers(1, rng.choice([2, 9]), people))
        places = rng.choice(5, len(patients), p=rng.dirichlet(np.full(5, 0.4))) - 1
        counts = site(len(patients), fewest, patients).counts(places)
        cells = [(counts.missing, places < 0)]
        cells += [(counts.rare, (places >= 0) & ~np.isin(places, list(counts.common)))]
        cells += [(count, places == value) for value, count in counts.common.items()]
        for count, rows in cells:
            assert count.low <= rows.sum() <= count.high
            if 0 < len(set(patients[rows])) < fewest:
                assert count.is_suppressed


def told(training, test):
    """Return what a site with these rows for each of three values says of its cohort."""
    places = np.concatenate([np.repeat([0, 1, 2], training), np.repeat([0, 1, 2], test)])
    rows = np.arange(len(places))
    return repr(Rounding(rows, 5, rows < sum(training)).counts(places))


@pytest.mark.parametrize("training", [(30, 11, 7), (24, 24, 0), (21, 14, 13), (40, 8, 0)])
def test_a_later_runs_exact_training_counts_pin_down_no_few_test_patients(training):
    alike = defaultdict(list)
    for first, second in product(range(13), repeat=2):
        test = (12 - first - second, first, second)
        if test[0] >= 0:
            alike[told(training, test)].append(test)
    largest = int(np.argmax(training))
    for tests in alike.values():
        if not any(test[largest] for test in tests):
            continue  # no rounding helps where the others must take up all of the test rows
        for counts in zip(*tests, strict=True):
            assert len(set(counts)) > 1 or not 0 < counts[0] < 5


@pytest.mark.parametrize("rows", range(10, 24))
def test_the_total_does_not_give_back_a_suppressed_count(rows):
    alike = defaultdict(set)
    for rare, second in product(range(1, 5), (0, 5, 6, 7, 8, 9)):
        if rows - rare - second >= 5:
            places = np.repeat([0, 1, 2], [rows - rare - second, second, rare])
            counts = Rounding(np.arange(rows), 5, places == 0).counts(places)
            if counts.rare.low:
                alike[repr(counts)].add(rare)
    assert all(len(possible) > 1 for possible in alike.values())


@pytest.mark.parametrize("rows", [12, 40, 400])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_a_mean_and_a_deviation_are_numpys_within_half_a_step(rows, scale):
    numbers = np.random.default_rng(rows).normal(50, 10, rows) * scale
    moments, marks = site(rows).moments(numbers, rows)
    assert not any(marks)
    assert abs(moments.mean - numbers.mean()) <= 0.501 * moments.grain
    assert abs(moments.deviation - numbers.std(ddof=1)) <= 0.501 * moments.grain
    assert moments.grain <= numbers.std() / (30 if rows == 400 else rows / 12)


def test_a_mean_is_too_coarse_to_give_the_sum_of_two_test_patients():
    numbers = np.random.default_rng(0).normal(50, 10, 400)
    numbers[10::5] = np.nan  # of the test rows, only 0 and 5 have a value
    moments, _ = site(400).moments(numbers, 322)
    assert moments.grain * 322 > 3 * 10


def test_one_patients_far_value_is_in_no_figure():
    numbers = np.random.default_rng(0).normal(50, 10, 200)
    told = []
    for far in (999, 5000):
        numbers[7] = far
        told.append(site(200).moments(numbers, 200))
    assert told[0] == told[1]
    assert told[0][1].trimmed
    assert told[0][0].mean == pytest.approx(np.delete(numbers, 7).mean(), abs=0.051)


@pytest.mark.parametrize(
    "numbers",
    [np.repeat([0.5, 1.5, np.nan], [60, 30, 10]), np.repeat([7.0, 8.5, np.nan], [2, 2, 96])],
    ids=["two values, whose counts the mean would tell", "four patients"],
)
def test_numbers_that_would_tell_too_much_are_withheld(numbers):
    moments, marks = site(100).moments(numbers, 90)
    assert (moments, marks.withheld) == (Moments(), 1)


def test_the_sites_moments_add_up_to_those_of_all_their_numbers():
    rng = np.random.default_rng(0)
    parts = [rng.normal(mean, 3, rows) for mean, rows in ((1e9, 20), (1e9 + 9, 50))]
    each = [Moments.of(len(part), part.mean(), part.std(ddof=1), 0) for part in parts]
    total = Moments(*map(sum, zip(*each, strict=True)))
    assert total.deviation == pytest.approx(np.concatenate(parts).std(ddof=1))


@pytest.mark.parametrize("size", [0, 3, 1500])
def test_a_sum_of_tables_gives_each_text_with_its_number_of_holders(size):
    shared = [f"größe {number} 血圧" for number in range(size)]
    sets = [[*shared, "a"], [*shared[::2], "b" * 700], []]
    table = UnionTable.holding(sum(map(count_by_length, sets)), "salt")
    assert table.decode(sum(map(table.encode, sets))) == Counter(sets[0] + sets[1])


def test_a_sum_that_no_texts_explain_is_refused():
    table = UnionTable.holding(count_by_length(["age"]), "salt")
    with pytest.raises(ValueError, match="told apart"):
        table.decode(table.encode(["age"]) + 1)
