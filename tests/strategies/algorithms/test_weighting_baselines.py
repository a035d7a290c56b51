"""SCAFFOLD, FedNova, and the references `local` and `central`."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_same,
    checkpoint,
    descend,
    federation_of,
    metrics,
    part,
    plain_plan,
    private_state,
    quick_run,
    random_examples,
    scripted_grid,
    tiny_model,
    train_with,
    weights,
)
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.common.protocol import wire
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.composed import ComposedStrategy

FULL_BATCH = {"train.batch-size": 10_000, "train.momentum": 0.0, "train.lr": 0.1}


def test_scaffold_corrects_each_gradient_and_updates_its_variate():
    model, expected, examples = tiny_model(), tiny_model(), random_examples(12)
    start = model.arrays()
    c, own = ({k: np.full_like(a, value) for k, a in start.items()} for value in (0.03, 0.01))
    view = {"received": c, "private": dict(own)}
    local, _ = train_with(part("scaffold"), model, examples, plain_plan(epochs=3), **view)

    def loss():
        drift = 0.02 * sum(parameter.sum() for parameter in expected.parameters())
        return F.cross_entropy(expected(examples.inputs), examples.labels) + drift

    descend(expected.parameters(), loss)
    assert_close(model.arrays(), expected.arrays())
    change = {k: (start[k] - array) / 0.3 - 0.03 for k, array in expected.arrays().items()}
    assert_close(local.sent, change)
    assert_close(local.private, {name: 0.01 + array for name, array in change.items()})


def test_scaffolds_variate_is_the_mean_over_all_clients(tmp_path):
    quick_run(tmp_path, {"method": "scaffold", "rounds": 4, "train.fraction": 0.5})
    saved = checkpoint(tmp_path)
    owns = [private_state(tmp_path, client) for client in saved.accepted]
    assert_close(
        saved.methods, {name: sum(own[name] for own in owns) / 4 for name in saved.methods}
    )
    assert saved.methods["scaffold/head.weight"].any()


def test_scaffolds_first_round_is_the_unweighted_mean(tmp_path):
    for method in ("scaffold", "local"):
        quick_run(tmp_path / method, {"method": method, "rounds": 1})
    alone = [private_state(tmp_path / "local", f"client-{number}") for number in range(4)]
    model = weights(tmp_path / "scaffold")
    assert_close(model, {name: sum(one[f"local/{name}"] for one in alone) / 4 for name in model})


def test_scaffold_does_not_give_a_private_head_away(tmp_path):
    quick_run(tmp_path, {"method": "scaffold+fedrep"})
    assert not checkpoint(tmp_path).methods["scaffold/head.weight"].any()


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9])
def test_effective_steps_are_the_distance_under_a_constant_gradient(momentum):
    weight = torch.zeros(1, requires_grad=True)
    optimiser = torch.optim.SGD([weight], lr=1, momentum=momentum)
    for _ in range(7):
        weight.grad = -torch.ones(1)
        optimiser.step()
    assert Trained(None, 7, momentum).effective_steps == pytest.approx(weight.item())


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ((2, 8), (0.25 * 2 + 0.75 * 8) * (0.25 * 4 / 2 + 0.75 * 8 / 8)),
        ((5, 5), 0.25 * 4 + 0.75 * 8),
    ],
)
def test_fednova_follows_its_formula_and_with_equal_steps_is_fedavg(steps, expected):
    def script(number, arrays, _):
        moved = {name: array + (4, 8)[number] for name, array in arrays.items()}
        return moved, (10, 30)[number], {"effective-steps": steps[number]}

    model = wire.to_record({"w": np.zeros(1), "running_var": np.zeros(1)})
    result = ComposedStrategy([part("fednova")]).start(scripted_grid(script, 2), model, 1)
    assert_close(wire.from_record(result.arrays), {"w": [expected], "running_var": [7]})


def test_with_one_client_both_references_equal_fedavg(tmp_path):
    for method in ("fedavg", "central", "local"):
        summary = quick_run(tmp_path / method, {"method": method, "partition.clients": 1})
    assert_same(weights(tmp_path / "central"), weights(tmp_path / "fedavg"))
    alone = api.load_model(tmp_path / "local/clients/client-0", factory="helpers:mlp").arrays()
    del alone["offset"]
    assert_close(alone, weights(tmp_path / "fedavg"))
    assert summary["accuracy"] is None
    assert summary["personal_accuracy_on_all"] > 0.5
    assert all(line["bytes_up"] < 400 for line in metrics(tmp_path / "local"))


def test_central_trains_on_the_union_of_the_clients_data(tmp_path):
    quick_run(tmp_path, FULL_BATCH | {"method": "central", "data.validation": 0.5})
    data, expected = federation_of({"data.validation": 0.5}), tiny_model(classes=10)
    rows = np.concatenate([holding.train for holding in data.clients.values()])
    images, labels = torch.tensor(data.pool.inputs(rows)), torch.tensor(data.pool.labels[rows])
    descend(expected.parameters(), lambda: F.cross_entropy(expected(images), labels))
    assert_close(weights(tmp_path), expected.arrays())
