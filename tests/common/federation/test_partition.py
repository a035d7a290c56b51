import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeadow.common.config.settings import Partition
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation import partition
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.strategies.experiment import make_experiment

SCHEMES = ["iid", "dirichlet", "equal-dirichlet", "shards"]


def rng(seed=0):
    return np.random.default_rng(seed)


def histograms(labels, parts):
    return np.array([np.bincount(labels[part], minlength=labels.max() + 1) for part in parts])


@given(st.sampled_from(SCHEMES), st.integers(1, 50), st.integers(0, 20), st.integers(0, 99))
def test_every_example_goes_to_exactly_one_client(scheme, clients, minimum, seed):
    labels = rng(seed).integers(7, size=1000)
    settings = Partition(scheme=scheme, clients=clients, min_samples=minimum)
    parts = partition.divide(labels, settings, rng(seed))[0]
    assert len(parts) == clients
    assert min(map(len, parts)) >= minimum
    assert sorted(np.concatenate(parts)) == list(range(1000))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_splits_are_disjoint_and_only_a_requested_cut_loses_examples(scheme):
    def rows(data, **changes):
        tables = {"data": data, "partition": {"scheme": scheme, **changes}}
        holdings = build_federation(make_experiment(tables)).clients.values()
        splits = ("train", "validation", "test")
        return [np.concatenate([getattr(h, split) for h in holdings]) for split in splits]

    train, validation, test = rows({"validation": 0.25})
    assert sorted(np.concatenate([train, validation, test])) == list(range(1797))
    assert len(validation) == pytest.approx(0.25 * 1438, abs=5)
    for cut, _, same_test in (rows({"limit": 500}), rows({}, imbalance=10)):
        assert len(cut) < 700
        assert set(cut) <= {*train, *validation}
        assert set(same_test) == set(test)


def test_a_thousand_skewed_clients_get_their_minimum_and_stay_skewed():
    labels = np.arange(60_000) % 10
    parts, moved = partition.divide(
        labels, Partition(scheme="dirichlet", clients=1000, alpha=0.1, min_samples=40), rng()
    )
    counts = histograms(labels, parts)
    assert counts.sum(1).min() == 40
    assert moved > 0
    assert (counts.max(1) / counts.sum(1)).mean() > 0.6
    with pytest.raises(InputError, match=r"partition\.min-samples = 61 cannot be met"):
        partition.divide(labels, Partition(scheme="dirichlet", clients=1000, min_samples=61), rng())


def test_a_repair_is_disclosed():
    experiment = make_experiment({"partition": {"clients": 100, "min-samples": 10}})
    assert any("Moved" in note for note in build_federation(experiment).notes)


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    labels, clients = np.arange(400_000) % 200, 10
    parts = partition.divide(
        labels, Partition(scheme="dirichlet", clients=clients, alpha=alpha), rng()
    )[0]
    expected = (1 / clients) * (1 - 1 / clients) / (clients * alpha + 1)
    assert (histograms(labels, parts) / 2000).var() == pytest.approx(expected, rel=0.15)


def test_shards_give_each_client_that_many_classes_at_most():
    labels = np.arange(1000) % 10
    parts = partition.divide(labels, Partition(scheme="shards", shards=2), rng())[0]
    assert (histograms(labels, parts) > 0).sum(1).max() == 2


@pytest.mark.parametrize(("classes", "total", "ends"), [(10, 12_406, 5000), (100, 10_847, 500)])
def test_the_long_tail_has_the_published_cifar_sizes(classes, total, ends):
    labels = np.arange(50_000) % classes
    counts = np.bincount(labels[partition.long_tail(labels, 100, rng())])
    assert (counts.sum(), counts[0], counts[-1]) == (total, ends, ends // 100)


def test_test_examples_follow_each_clients_label_mix():
    labels = np.repeat([0, 1, 2], 40)
    models = [np.array([0] * 30), np.array([0] * 10 + [1] * 20), np.array([], dtype=int)]
    counts = histograms(labels, partition.divide_like(labels, models, rng()))
    assert counts.tolist() == [[30, 0, 20], [10, 40, 20], [0, 0, 0]]


@pytest.mark.parametrize("alpha", [1e-6, 0.1, 1.0, 1000.0])
def test_equal_dirichlet_has_equal_sizes_and_the_concentration_of_its_alpha(alpha):
    labels, settings = np.arange(50_003) % 10, Partition(scheme="equal-dirichlet", clients=200)
    counts = histograms(labels, partition.divide(labels, settings.changed(alpha=alpha), rng())[0])
    assert set(counts.sum(1)) == {250, 251}
    # The expected sum of a mix's squared shares. A class that runs out dilutes its clients' mixes.
    expected = (alpha + 1) / (10 * alpha + 1)
    assert 0.7 < np.square(counts / 250).sum(1).mean() / expected < 1.1
