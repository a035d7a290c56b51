"""FedDyn, FedSAM and FedBN against their papers' algorithms, written out by autograd."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    aggregate,
    assert_close,
    descend,
    federation_info,
    part,
    plain_plan,
    quick_run,
    random_examples,
    tiny_model,
    train_with,
    weights,
)
from safetensors.numpy import load_file
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedmeadow.api import InputError
from fedmeadow.common.protocol.handshake import ClassCounts


def vector_of(model):
    return parameters_to_vector(model.parameters())


def test_feddyn_is_the_papers_algorithm_with_partial_rounds():
    alpha = 0.7
    data = {name: random_examples(6, seed=seed) for seed, name in enumerate("abc")}
    counts = dict.fromkeys(data, ClassCounts(train={0: 6}, validation={}, test={}))
    server = part("feddyn", alpha=alpha)
    server.meet(replace(federation_info({}, tiny_model().spec), counts=counts))
    ours = tiny_model().arrays()
    private = {name: {} for name in data}
    theta = vector_of(tiny_model()).detach()
    gradients = dict.fromkeys(data, torch.zeros_like(theta))
    h = torch.zeros_like(theta)

    def solve(name):
        model = tiny_model()
        vector_to_parameters(theta.clone(), model.parameters())

        def loss():
            own = vector_of(model)
            risk = cross_entropy(model(data[name].inputs), data[name].labels)
            return risk - gradients[name] @ own + alpha / 2 * (own - theta).square().sum()

        descend(model.parameters(), loss)
        return vector_of(model).detach()

    for cohort in ("ab", "bc", "abc", "a"):
        solved = {name: solve(name) for name in cohort}
        gradients |= {name: gradients[name] - alpha * (solved[name] - theta) for name in cohort}
        h = h - alpha / len(data) * sum(own - theta for own in solved.values())
        theta = sum(solved.values()) / len(cohort) - h / alpha

        updates = {}
        for name in cohort:
            model = tiny_model().adopt(ours)
            client = part("feddyn", alpha=alpha)
            train_with(client, model, data[name], plain_plan(epochs=3), private=private[name])
            updates[name] = {k: a - ours[k] for k, a in model.arrays().items()}, {"samples": 6}
        ours, _ = aggregate([server], updates, len(data), ours)
        torch.testing.assert_close(vector_of(tiny_model().adopt(ours)), theta, atol=1e-5, rtol=0)


def test_fedsam_descends_the_gradient_from_uphill():
    examples = random_examples(6)
    model = tiny_model()
    expected = deepcopy(model)

    def gradient_at(point):
        vector_to_parameters(point.clone(), expected.parameters())
        loss = cross_entropy(expected(examples.inputs), examples.labels)
        return parameters_to_vector(torch.autograd.grad(loss, list(expected.parameters())))

    point = vector_of(model).detach()
    for _ in range(3):
        slope = gradient_at(point)
        point = point - 0.1 * gradient_at(point + 0.4 * slope / slope.norm())
    train_with(part("fedsam", rho=0.4), model, examples, plain_plan(epochs=3))
    torch.testing.assert_close(vector_of(model), point, atol=1e-6, rtol=0)


NORMED = {"model.name": "convnet", "data.limit": 60, "rounds": 2, "personal.mask": False}


def personal(folder, number):
    return load_file(folder / "clients" / f"client-{number}" / "personal.safetensors")


def test_fedbn_shares_all_but_batchnorm(tmp_path):
    quick_run(tmp_path, NORMED | {"method": "fedbn", "train.fraction": 0.25})
    fresh = tiny_model("convnet", classes=10)
    norms = [name for name, m in fresh.named_modules() if isinstance(m, torch.nn.BatchNorm2d)]
    start = fresh.arrays()
    shared = weights(tmp_path)
    clients = [personal(tmp_path, number) for number in range(4)]
    for name in start:
        is_local = name.rpartition(".")[0] in norms
        assert np.array_equal(shared[name], start[name]) == is_local, name
        assert all(np.array_equal(own[name], shared[name]) for own in clients) != is_local, name
    # Two rounds cannot have drawn all four, and yet each has statistics of its own.
    assert len({own[f"{norms[0]}.running_mean"].tobytes() for own in [start, *clients]}) == 5


def test_fedbn_with_one_client_is_fedavg(tmp_path):
    for method in ("fedbn", "fedavg"):
        quick_run(tmp_path / method, NORMED | {"method": method, "partition.clients": 1})
    assert_close(personal(tmp_path / "fedbn", 0), weights(tmp_path / "fedavg"))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({}, "this model has none"), (NORMED | {"train.freeze-norm": True}, "freeze-norm = false")],
)
def test_fedbn_needs_batchnorm_that_learns(tmp_path, changes, reason):
    with pytest.raises(InputError, match=reason):
        quick_run(tmp_path, changes | {"method": "fedbn"})
