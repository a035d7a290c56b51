import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.experiments.study import measure
from fedmeadow.experiments.two_layer import CLASSES, Network, Setting

sweeps = st.builds(
    Setting,
    misaligned=st.integers(0, 10),
    balance=st.floats(0, 0.5),
    steps=st.integers(1, 20),
    clients=st.sampled_from([2, 4]),
)


@given(sweeps, st.integers(0, 99))
def test_the_coefficients_rebuild_the_weights_and_keep_their_signs(setting, seed):
    net = Network.draw(setting, seed)
    start, mu = net.weights.copy(), net.mu
    units = net.noises / np.square(net.noises).sum(2, keepdims=True)
    assert np.abs(net.noises @ mu).max() < 1e-10
    for _ in range(3):
        before = net.gamma.copy()
        net.round()
        signal = (CLASSES[:, None] * net.gamma)[..., None] * mu / (mu @ mu)
        rebuilt = start + signal + np.einsum("kjri,kid->jrd", net.p, units)
        np.testing.assert_allclose(rebuilt, net.weights, atol=1e-10, rtol=0)
        assert (net.gamma >= before).all()
        assert (net.p * CLASSES[:, None, None] * net.labels[:, None, None, :] >= 0).all()
    moves = (net.weights - start).reshape(-1, len(mu))
    solved = np.linalg.lstsq(units.reshape(-1, len(mu)).T, moves.T)[0]
    np.testing.assert_allclose(solved.T.ravel(), net.p.transpose(1, 2, 0, 3).ravel(), atol=1e-9)


@pytest.mark.parametrize("balance", [0, 0.3, 0.5])
def test_one_local_step_is_autograd_on_the_pooled_data(balance):
    net = Network.draw(Setting(balance=balance, steps=1, misaligned=4), 0)
    weights = torch.tensor(net.weights, requires_grad=True)
    labels, noises = torch.tensor(net.labels).flatten(), torch.tensor(net.noises).flatten(0, 1)
    patches = torch.stack([labels[:, None] * torch.tensor(net.mu), noises])
    for _ in range(5):
        by_class = torch.einsum("jrd,pid->jrpi", weights, patches).relu().sum(2).mean(1)
        loss = F.softplus(-labels * (by_class[0] - by_class[1])).mean()
        assert net.loss() == pytest.approx(loss.item())
        weights.data -= 0.1 * torch.autograd.grad(loss, weights)[0]
        net.round()
    np.testing.assert_allclose(net.weights, weights.detach(), atol=1e-12)


@pytest.mark.parametrize("count", [0, 3, 10])
def test_a_forced_count_is_exact_and_keeps_the_norms(count):
    net, other = (Network.draw(Setting(misaligned=n), 1) for n in (count, 5))
    assert ((net.weights @ net.mu * CLASSES[:, None]) < 0).sum(1).tolist() == [count, count]
    np.testing.assert_allclose(*(np.linalg.norm(n.weights, axis=2) for n in (net, other)))


def test_under_skew_only_aligned_filters_gain_from_more_local_steps():
    short, long = (
        measure(Setting(misaligned=5, balance=0, steps=n), 3)["first"] for n in (10, 100)
    )
    assert long["misaligned"]["signal"] < 1.2 * short["misaligned"]["signal"]
    assert long["aligned"]["signal"] > 3 * short["aligned"]["signal"]


def test_misaligned_filters_hurt_only_under_skew_and_with_local_steps():
    def error(balance, steps):
        return measure(Setting(misaligned=10, balance=balance, steps=steps), 10)["error"]

    assert error(0, 100) > 0.05
    assert error(0.5, 100) < 0.01
    assert error(0, 1) < 0.01


def test_the_study_writes_its_sweep_and_plots(tmp_path):
    rows = api.study({"steps": 100, "tests": 50}, draws=1, out=tmp_path)
    assert len(rows) == 3 * 6
    assert json.loads((tmp_path / "study.json").read_text())["rows"] == rows
    assert (tmp_path / "report.html").read_text().count("<svg") == 3
    with pytest.raises(api.InputError, match="is not empty"):
        api.study(out=tmp_path)


@pytest.mark.parametrize(
    "bad",
    [
        {"signal": 0},
        {"dimension": 1},
        {"steps": 0},
        {"balance": 0.6},
        {"misaligned": 11},
        {"examples": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(tmp_path, bad):
    with pytest.raises(api.InputError, match=next(iter(bad))):
        api.study(bad, out=tmp_path)
