"""`alignment` and `diagnostics`: their maths, and that they change nothing."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import assert_same, federation_of, quick_run, random_examples, tiny_model, weights
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from fedmeadow import api
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.algorithms.alignment import agreement_sums, summarise
from fedmeadow.strategies.components import heterogeneity
from fedmeadow.strategies.components.heads.class_statistics import class_statistics

CONVNET = {"model.name": "convnet", "data.limit": 300}


def test_a_model_agrees_with_itself_until_a_filter_is_negated():
    model, images = tiny_model("convnet"), random_examples(20).inputs
    before, negated = model.arrays(), deepcopy(model)
    assert summarise(agreement_sums(deepcopy(model), model, [images]))["misaligned"] == 0
    for parameter in negated.backbone.conv1.parameters():
        parameter.data[3] *= -1
    agreement, terms = agreement_sums(negated, model, [images])["conv1"]
    assert np.flatnonzero(agreement < 0).tolist() == [3]
    assert (np.abs(agreement) == terms).all()
    assert (terms == 20 * 8 * 8).all()
    assert_same(model.arrays(), before)


def test_the_clients_sums_give_the_share_on_their_pooled_images(tmp_path):
    changes = CONVNET | {"method": "alignment", "alignment.examples": 10_000, "train.lr": 1.0}
    changes |= {"train.freeze-norm": True, "train.clip": 1.0}  # so the stored statistics are used
    found = quick_run(tmp_path / "run", changes)["findings"]["alignment"]["rounds"]
    quick_run(tmp_path / "start", CONVNET | {"method": "fedavg", "rounds": 0})
    federation = federation_of(changes)
    rows = np.concatenate([holding.train for holding in federation.clients.values()])
    images = torch.from_numpy(federation.pool.inputs(rows))
    models = [api.load_model(tmp_path / name) for name in ("start", "run")]
    means = []
    for layer, depth in (("conv1", 1), ("conv2", 5), ("conv3", 9)):
        with torch.no_grad():
            first, last = (m.backbone[:depth](m.preprocessing(images)).sign() for m in models)
        means += (own := (first * last).mean((0, 2, 3))).tolist()
        assert found[0]["layers"][layer] == pytest.approx(float((own < 0).float().mean()))
    assert [one["round"] for one in found] == [0, 1, 2]
    assert found[0]["agreement"] == pytest.approx(np.mean(means), abs=1e-4)
    assert found[0]["misaligned"] > 0


@pytest.mark.parametrize(
    "changes", [{}, {"method": "heterofl+alignment", "model.widths": [1, 0.5]}]
)
@pytest.mark.exhaustive
def test_a_model_that_has_not_moved_has_no_misaligned_filter(tmp_path, changes):
    still = CONVNET | {"method": "alignment", "train.lr": 1e-9, "train.batch-size": 10} | changes
    for found in quick_run(tmp_path, still)["findings"]["alignment"]["rounds"]:
        assert (found["misaligned"], found["agreement"]) == (0, pytest.approx(1, abs=1e-3))


def test_a_model_without_convolutions_is_refused(tmp_path):
    with pytest.raises(api.InputError, match="has none"):
        quick_run(tmp_path, {"method": "alignment"})


def test_measuring_changes_no_weight_and_fills_the_report(tmp_path):
    quick_run(tmp_path / "plain", CONVNET | {"method": "fedloge"})
    summary = quick_run(tmp_path / "seen", CONVNET | {"method": "alignment+fedloge+diagnostics"})
    assert_same(weights(tmp_path / "seen"), weights(tmp_path / "plain"))
    found = summary["findings"]["diagnostics"]
    assert list(found["cka"]) == ["conv1", "conv2", "conv3", "head"]
    assert found["cka"]["conv1"] > found["cka"]["head"]
    assert found["heads"][1]["ratio"] == pytest.approx(1)  # after GA-FR
    assert 0.4 < len(found["features"][0]["masked"]) / 128 < 0.8
    page = (tmp_path / "seen" / "report.html").read_text()
    assert all(text in page for text in ("Misaligned", "diversity", "CKA", "median relative"))


@given(st.integers(1, 6), st.floats(1e-3, 1e3), st.integers(0, 99))
def test_diversity_is_at_least_that_of_identical_updates_and_has_no_unit(count, scale, seed):
    updates = np.random.default_rng(seed).normal(size=(count, 7))
    diversity = heterogeneity.gradient_diversity([updates[:, :3], updates[:, 3:]])
    assert diversity == pytest.approx(np.square(updates).sum() / np.square(updates.sum(0)).sum())
    assert diversity >= 1 / count - 1e-12
    assert heterogeneity.gradient_diversity([scale * updates]) == pytest.approx(diversity)
    assert heterogeneity.gradient_diversity([[updates[0], -updates[0]]]) is None


def test_cka_equals_its_formula_on_features():
    x, y = torch.randn(30, 14, generator=torch.Generator().manual_seed(0)).split([5, 9], dim=1)
    a, b = x - x.mean(0), y - y.mean(0)
    expected = (b.T @ a).norm() ** 2 / ((a.T @ a).norm() * (b.T @ b).norm())
    assert heterogeneity.mean_cka([x, y]) == pytest.approx(float(expected), rel=1e-4)
    assert heterogeneity.mean_cka([x, torch.ones(30, 2)]) is None


def test_norms_are_ranked_against_counts_with_ties():
    rows, counts = np.random.default_rng(0).normal(size=(6, 4)), np.array([0, 0, 5, 9, 9, 1])
    expected = spearmanr(np.linalg.norm(rows, axis=1), counts).statistic
    assert heterogeneity.describe_norms(rows, counts)["correlation"] == pytest.approx(expected)


def test_label_skew_is_what_chance_does_not_explain():
    apart = heterogeneity.describe_labels({"a": np.array([900, 0]), "b": np.array([0, 300])})
    assert apart["label_distance"] == pytest.approx(0.75 * 0.25 + 0.25 * 0.75)
    assert (apart["tail"], apart["size_imbalance"]) == (3, 3)
    small = np.random.default_rng(0).multinomial(10, [0.1] * 10, size=500)
    alike = heterogeneity.describe_labels({str(n): row for n, row in enumerate(small)})
    assert alike["label_distance"] > 0.3
    assert alike["label_skew"] < 0.02
    one_each = {str(n): 20 * np.eye(100)[n % 100] for n in range(200)}
    assert heterogeneity.describe_labels(one_each)["label_skew"] > 0.9


@pytest.mark.parametrize(("spread", "share"), [(0, 0), (1, 0.5)])
def test_domain_shift_is_the_clients_share_of_the_variance_whatever_their_labels(spread, share):
    rng, total = np.random.default_rng(0), ExactSum()
    centres = 5 * rng.normal(size=(4, 30))
    for _ in range(60):
        labels = rng.choice(4, 12, p=rng.dirichlet([0.2] * 4))
        features = centres[labels] + spread * rng.normal(size=30) + rng.normal(size=(12, 30))
        sums = class_statistics(torch.tensor(features), torch.tensor(labels), 4, "diagonal")
        total.add(sums | heterogeneity.cell_sums(sums))
    assert heterogeneity.domain_shift(total.total()) == pytest.approx(share, abs=0.04)
