"""FedDyn, FedSAM and FedBN against their papers' algorithms, written out by autograd."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from data_files import write_source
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

from fedmeadow import api
from fedmeadow.api import InputError
from fedmeadow.common.models.modes import batch_norms, has_blank_norms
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


@pytest.fixture(scope="module")
def fedbn_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("fedbn")
    quick_run(out, NORMED | {"method": "fedbn", "train.fraction": 0.25})
    return out


def test_fedbn_shares_all_but_batchnorm(fedbn_run):
    fresh = tiny_model("convnet", classes=10)
    norms = [name for name, m in fresh.named_modules() if isinstance(m, torch.nn.BatchNorm2d)]
    start = fresh.arrays()
    shared = weights(fedbn_run)
    clients = [personal(fedbn_run, number) for number in range(4)]
    for name in start:
        is_local = name.rpartition(".")[0] in norms
        assert np.array_equal(shared[name], start[name]) == is_local, name
        assert all(np.array_equal(own[name], shared[name]) for own in clients) != is_local, name
    # Two rounds cannot have drawn all four, and yet each has statistics of its own.
    assert len({own[f"{norms[0]}.running_mean"].tobytes() for own in [start, *clients]}) == 5


@pytest.mark.filterwarnings("ignore:.*cannot predict")
def test_a_client_that_joins_after_fedbn_gets_statistics_of_its_own(fedbn_run, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
    source = write_source(tmp_path / "new", "npz", np.arange(20) % 2, images)
    api.adapt(fedbn_run, source, to=tmp_path / "own.safetensors")
    model = api.load_model(tmp_path / "own.safetensors")
    first = next(iter(batch_norms(model).values()))
    inputs = []
    first.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    model(torch.from_numpy(images)[..., None])
    torch.testing.assert_close(first.running_mean, inputs[0].mean((0, 2, 3)))


def test_only_a_personal_model_of_fedbn_is_a_pretrained_start(fedbn_run, tmp_path):
    with pytest.raises(InputError, match=r"never trained.*personal\.safetensors"):
        quick_run(tmp_path, NORMED | {"model.pretrained": str(fedbn_run)})
    assert not has_blank_norms(personal(fedbn_run, 0))


@pytest.mark.parametrize("changes", [{"train.steps": 5}, {"train.loss": "torch.nn:NLLLoss"}])
def test_adapt_refuses_the_keys_that_it_would_ignore(fedbn_run, tmp_path, changes):
    with pytest.raises(InputError, match="takes neither"):
        api.adapt(fedbn_run, "digits", to=tmp_path / "own.safetensors", overrides=changes)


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
