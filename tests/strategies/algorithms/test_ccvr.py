import numpy as np
import pytest
import torch
from helpers import assert_same, part, quick_run, weights
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedmeadow.common.models.classifier import tukey
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.algorithms.ccvr import draw_gaussian, virtual_features
from fedmeadow.strategies.components.heads.class_statistics import Pooled, class_statistics


def pool(features, labels, classes, moments="full", owners=None, reported=None):
    owners = np.zeros(len(labels), int) if owners is None else owners
    total = ExactSum()
    for client in range(owners.max() + 2):  # the last client is empty
        z, y = (torch.tensor(array[owners == client]) for array in (features, labels))
        total.add(class_statistics(z, y, classes, moments, reported))
    return Pooled.of(total.total(), moments)


def gaussians(counts, width=5, seed=0):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    return rng.normal(size=(len(labels), width)) + 5 * np.eye(width)[labels], labels


class Federation:
    def __init__(self, features, labels, classes):
        self.data, self.notes = (features, labels, classes), []
        self.note = self.notes.append

    def total_by_class(self, question, model, expected, given, floor, combine):
        moments = "pooled" if len(expected["squares"]) == 1 else "full"
        pooled = pool(*self.data, moments)
        return {name: getattr(pooled, name).numpy() for name in expected}


def finish(name, head, clients, **options):
    model = {"head.weight": np.float32(head[0]), "head.bias": np.float32(head[1])}
    return part(name, transform="none", **options).finish(model, clients)


@given(st.integers(1, 30), st.integers(0, 1000))
def test_pooled_statistics_equal_the_central_ones(clients, seed):
    features, labels = gaussians([12, 2, 7], seed=seed)
    owners = np.random.default_rng(seed).integers(clients, size=len(labels))
    full, diagonal = (pool(features, labels, 3, kind, owners) for kind in ("full", "diagonal"))
    for label in range(3):
        z = features[labels == label]
        np.testing.assert_allclose(full.means[label], z.mean(0), atol=1e-8, rtol=0)
        np.testing.assert_allclose(full.covariance(label), np.cov(z.T), atol=1e-8, rtol=0)
        np.testing.assert_allclose(diagonal.covariance(label), z.var(0, ddof=1), atol=1e-8, rtol=0)


def test_the_papers_form_of_means_and_covariances_agrees():
    features, labels = gaussians([20])
    owners = np.repeat([0, 1, 2], [3, 7, 10])
    groups = [features[owners == client] for client in range(3)]
    mean = sum(len(z) * z.mean(0) for z in groups) / 20
    spread = sum(
        (len(z) - 1) * np.cov(z.T) + len(z) * np.outer(z.mean(0) - mean, z.mean(0) - mean)
        for z in groups
    )
    pooled = pool(features, labels, 1, owners=owners)
    np.testing.assert_allclose(pooled.covariance(0), spread / 19, atol=1e-8)


def test_constant_offset_features_and_tiny_classes():
    rng, labels = np.random.default_rng(0), np.repeat([1, 2, 3], [1, 2, 5])
    features = rng.normal(size=(8, 64)) * (np.arange(64) % 4 > 0) + 1e4
    features = features.astype(np.float32)  # as every backbone gives them
    pooled = pool(features, labels, 4, owners=np.arange(8) % 3)
    two, five = np.cov(features[1:3].T), np.cov(features[3:].T)
    for label, expected in [(1, (two + 4 * five) / 5), (2, two), (3, five)]:
        np.testing.assert_allclose(pooled.covariance(label), expected, atol=1e-6)
    virtual = virtual_features(pooled, 50, seed=0)
    assert pooled.present == [1, 2, 3]
    assert virtual.labels.bincount().tolist() == [50, 50, 50]
    assert virtual.inputs.isfinite().all()


@pytest.mark.parametrize("diagonal", [False, True])
def test_draws_from_a_singular_covariance_have_its_moments(diagonal):
    factor = torch.tensor([[1.0, 0], [2, 0], [1, -1], [0, 0]], dtype=torch.float64)
    mean, covariance = torch.arange(4.0).double(), factor @ factor.T
    given_ = covariance.diagonal() if diagonal else covariance
    draws = draw_gaussian(mean, given_, 100_000, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.03)
    np.testing.assert_allclose(draws.T.cov(), given_.diag() if diagonal else given_, atol=0.06)


def test_two_examples_can_be_recovered_unless_their_class_is_left_out():
    features, labels = gaussians([2, 3])
    pooled = pool(features, labels, 2)
    values, vectors = np.linalg.eigh(pooled.covariance(0).numpy())
    half = np.sqrt(values[-1] / 2) * vectors[:, -1]
    recovered = sorted((pooled.means[0].numpy() + sign * half).tolist() for sign in (1, -1))
    np.testing.assert_allclose(recovered, sorted(features[:2].tolist()), atol=1e-6)
    hidden = pool(features, labels, 2, reported=[1])
    assert hidden.counts.tolist() == [0, 3]
    assert not hidden.sums[0].any()
    assert not hidden.squares[0].any()


def test_power_one_is_the_identity_on_non_negative_features():
    assert tukey(torch.tensor([0, 0.3, 9]), 1.0).tolist() == pytest.approx([0, 0.3, 9])
    assert tukey(torch.tensor([-4, 0.25, 9]), 0.5).tolist() == [0, 0.5, 3]


@pytest.mark.parametrize("name", ["ccvr", "lda"])
def test_a_biased_head_is_balanced(name):
    test, truth = gaussians([100] * 3, seed=1)
    head = (0.2 * np.eye(3, 5), np.array([2, 0, -2]))
    model = finish(name, head, Federation(*gaussians([300, 30, 10]), 3))
    assert ((test @ head[0].T + head[1]).argmax(1) == truth).mean() < 0.4
    assert ((test @ model["head.weight"].T + model["head.bias"]).argmax(1) == truth).mean() > 0.97


def test_an_unseen_class_is_reported_and_keeps_its_row_or_is_masked():
    head, clients = (np.ones((3, 5)), np.ones(3)), Federation(*gaussians([9, 0, 9]), 3)
    model = finish("ccvr", head, clients, samples=20)
    assert (model["head.weight"] == 1).all(1).tolist() == [False, True, False]
    assert finish("lda", head, clients)["offset"].tolist() == [0, -np.inf, 0]
    assert all("classes numbered 1;" in note for note in clients.notes)
    assert len(clients.notes) == 2


def test_with_one_class_the_model_is_kept():
    clients = Federation(*gaussians([9, 0]), 2)
    assert (finish("ccvr", (np.ones((2, 5)), np.ones(2)), clients)["head.weight"] == 1).all()
    assert "fewer than two classes" in clients.notes[0]


def test_lda_equals_scikit_learns():
    features, labels = gaussians([40, 40, 40])
    model = finish("lda", (np.ones((3, 5)), np.ones(3)), Federation(features, labels, 3))
    # It mixes (1 - s) S + s mean(diag S) I, and divides the scatter by N instead of N - C.
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=1 / 11).fit(features, labels)
    scale = (117 / 120) / 1.1
    np.testing.assert_allclose(model["head.weight"], theirs.coef_ * scale, atol=1e-5)
    np.testing.assert_allclose(
        model["head.bias"], (theirs.intercept_ + np.log(3)) * scale, rtol=1e-5
    )


def test_a_huge_upload_is_shown_with_the_smaller_modes():
    [advice] = part("ccvr").advise({"head.weight": np.zeros((100, 2048))})
    assert "1.7 GB" in advice
    assert '"diagonal" (3.3 MB)' in advice
    assert "lda (18.4 MB)" in advice


def test_the_backbone_and_its_buffers_are_untouched(tmp_path):
    backbones = []
    for method in ("fedavg", "ccvr", "lda"):
        quick_run(tmp_path / method, {"method": method, "model.name": "convnet", "rounds": 1})
        model = weights(tmp_path / method)
        assert ("power" in model) == (method == "ccvr")
        backbones.append({name: a for name, a in model.items() if name.startswith("backbone.")})
    assert_same(backbones[0], backbones[1])
    assert_same(backbones[0], backbones[2])


def test_the_transform_switches_itself_off_for_signed_features(tmp_path):
    summary = quick_run(tmp_path, {"model.name": "helpers:signed_features"})
    assert "power" not in weights(tmp_path)
    assert any("features are negative" in note for note in summary["notes"])


@pytest.mark.parametrize("finisher", ["ccvr", "lda"])
@pytest.mark.parametrize("trainer", ["fedavg", "fedprox", "fedavgm", "fedadam", "moon"])
@pytest.mark.sampled
def test_both_finishes_go_on_top_of_every_trainer(tmp_path, trainer, finisher):
    changes = {
        "method": f"{trainer}+{finisher}",
        "ccvr.samples": 1000,
        "ccvr.covariance": "diagonal",
    }
    stages = quick_run(tmp_path, changes)["stages"]
    assert stages[finisher] > max(stages["trained"], 0.5)
