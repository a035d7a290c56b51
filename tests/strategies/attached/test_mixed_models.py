"""FedFD and the measure of alignment on a user's own models, loops and loaders."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from own_apps import (
    RecordingGrid,
    add_handlers,
    balanced_accuracy,
    batches_of,
    initial,
    load_data,
    loaded,
)
from torch import nn
from torch.nn import functional as F

from fedmeadow.client import attach
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.strategies import CCVR, FedFD, FedPW, measure_alignment
from fedmeadow.strategies.attached.mixed.models import Catalogue

PROXY = torch.randn(16, 6, generator=torch.Generator().manual_seed(1))


class Dense(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.out = nn.Linear(width, 3, bias=False)
        self.body = nn.Sequential(nn.Linear(6, width), nn.Tanh())

    def forward(self, inputs):
        return self.out(self.body(inputs)).log_softmax(1)


class Filters(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        layers = nn.Conv1d(1, width, 3), nn.BatchNorm1d(width), nn.ReLU(), nn.Flatten()
        self.body = nn.Sequential(*layers)
        self.out = nn.Linear(4 * width, 3)

    def forward(self, inputs):
        return self.out(self.body(inputs[:, None]))


Narrow = partial(Dense, 4)
MODELS = [Dense, Narrow, Filters]


def train(net, batches):
    optimiser = torch.optim.SGD(net.train().parameters(), lr=0.1)
    for inputs, labels in batches:
        optimiser.zero_grad()
        F.cross_entropy(net(inputs), labels).backward()
        optimiser.step()


def chosen_from(models):
    return lambda context: models[context.node_config["partition-id"]]()


def nodes_with(models, in_handlers=None, attached=True):
    """Node n has `models[n]`, and an ordinary loop."""
    app = add_handlers(ClientApp(), chosen_from(in_handlers or models), loop=train)
    if attached:
        attach(app, model=chosen_from(models), data=load_data, device="cpu")
    return RecordingGrid(app, len(models))


def trained_by_the_nodes(grid, models):
    replies = [reply for sent, reply in grid.calls if sent.metadata.message_type == "train"]
    replies.sort(key=lambda reply: reply.metadata.src_node_id)
    # The Strategy has renamed the arrays, and kept their order.
    nets = [model() for model in models]
    for net, reply in zip(nets, replies, strict=True):
        arrays = map(torch.tensor, reply.content["arrays"].to_numpy_ndarrays())
        net.load_state_dict(dict(zip(net.state_dict(), arrays, strict=True)))
    return nets


def test_without_distillation_each_entry_is_the_mean_of_the_nodes_that_hold_it():
    grid = nodes_with(MODELS)
    result = FedFD(model=MODELS, proxy=PROXY, distill={"epochs": 0}).start(grid, initial(Dense), 1)
    wide, narrow, filters = trained_by_the_nodes(grid, MODELS)
    got = [loaded(model, arrays) for model, arrays in zip(MODELS, result.models, strict=True)]
    shared = (wide.body[0].weight[:4] + narrow.body[0].weight) / 2
    torch.testing.assert_close(got[0].body[0].weight, torch.cat([shared, wide.body[0].weight[4:]]))
    torch.testing.assert_close(got[1].body[0].weight, shared)
    torch.testing.assert_close(got[1].out.weight, (wide.out.weight[:, :4] + narrow.out.weight) / 2)
    torch.testing.assert_close(got[2].out.weight, filters.out.weight)
    assert result.arrays == result.models[0]
    accuracy = result.evaluate_metrics_clientapp[1]["accuracy"]
    assert accuracy == pytest.approx(np.mean(list(map(balanced_accuracy, got))))


def test_a_step_of_distillation_is_the_papers():
    models = [Dense, Filters]
    grid = nodes_with(models)
    strategy = FedFD(
        model=models, proxy=[(PROXY, None)], distill={"lr": 0.02, "clip": 0.0}, projection_rate=0.0
    )
    result = strategy.start(grid, initial(Dense), 1)
    students = trained_by_the_nodes(grid, models)  # each family has one node
    features = [students[0].body(PROXY), students[1].body(PROXY[:, None])]
    titles = ["model[0] (Dense)", "model[1] (Filters)"]
    loss = 0
    for title, own in zip(titles, features, strict=True):
        for teacher, taught in zip(titles, features, strict=True):
            free = torch.tensor(strategy.parts[0].state[f"projection/{title}/{teacher}@1.0"])
            turned = (own @ torch.matrix_exp(free - free.T)).log_softmax(1)
            loss += 50 / 2 * F.kl_div(turned, taught.detach().softmax(1), reduction="batchmean")
    loss.backward()
    got = [loaded(model, arrays) for model, arrays in zip(models, result.models, strict=True)]
    for student, net in zip(students, got, strict=True):
        before = student.body[0].weight
        assert 0.02 * before.grad.abs().max() > 1e-3
        torch.testing.assert_close(net.body[0].weight, before - 0.02 * before.grad)
        torch.testing.assert_close(net.out.weight, student.out.weight)


def test_batchnorm_is_refitted_in_a_secure_sum_and_a_lone_node_is_not_asked():
    models = [Filters, partial(Filters, 1)]
    held = [Filters, *models]
    grid = nodes_with(held)
    result = FedFD(model=models, proxy=PROXY).start(grid, initial(Filters), 1)
    wide, narrow = map(loaded, models, result.models)
    inputs = torch.cat([inputs for node in (0, 1) for inputs, _ in batches_of(node)])
    seen = wide.body[0](inputs[:, None])
    torch.testing.assert_close(wide.body[1].running_mean, seen.mean((0, 2)))
    torch.testing.assert_close(wide.body[1].running_var, seen.var((0, 2)))
    alone = trained_by_the_nodes(grid, held)[2]
    torch.testing.assert_close(narrow.body[1].running_var, alone.body[1].running_var)
    answers = [reply for sent, reply in grid.calls if "query" in sent.metadata.message_type]
    assert {key for reply in answers for key in reply.content.array_records} == {wire.MASKED}


def test_only_models_with_fewer_channels_in_plain_layers_are_slices():
    def convolutions(channels, kernel):
        return nn.Sequential(nn.Conv1d(1, channels, kernel), nn.Linear(channels, 3))

    def recurrent(width):
        return nn.Sequential(nn.GRU(6, width), nn.Linear(width, 3))

    factories = [partial(convolutions, *sizes) for sizes in ((2, 3), (8, 3), (4, 1))]
    factories += [partial(recurrent, 8), partial(recurrent, 4)]
    models = Catalogue(factories).with_heads(dict.fromkeys(range(5), "1"))
    families = [model.spec.architecture for model in models]
    assert families == [f"model[{place}] (Sequential)" for place in (1, 1, 2, 3, 4)]


def test_it_wraps_and_is_wrapped_and_the_first_model_may_be_a_narrow_one():
    models = [Narrow, Filters, Dense]
    grid = nodes_with(models)
    start = initial(Narrow)
    seen = []
    strategy = FedPW(FedFD(flower.FedProx(proximal_mu=0.5), model=models, proxy=PROXY))
    result = strategy.start(grid, start, 2, evaluate_fn=lambda _, arrays: seen.append(arrays))
    assert seen[0] == start
    assert seen[2] == result.models[0] != start
    assert 0 < result.evaluate_metrics_clientapp[2]["accuracy"] <= 1
    sent = [sent.content for sent, _ in grid.calls if sent.metadata.message_type == "train"]
    assert [content["config"]["proximal-mu"] for content in sent] == [0.5] * 6


def test_numpy_clients_and_a_node_that_joins_late_take_part():
    class Own(NumPyClient):
        def __init__(self, context):
            self.number = context.node_config["partition-id"]

        def fit(self, parameters, config):
            shapes[self.number] = [array.shape for array in parameters]
            return parameters, 10, {}

    shapes = {}
    models = [Dense, Filters, Narrow, Narrow]
    app = ClientApp(client_fn=lambda context: Own(context).to_client())
    attach(app, model=chosen_from(models), data=lambda _: batches_of(0), device="cpu")
    grid = RecordingGrid(app, 4)
    everyone = grid.get_node_ids()
    grid.get_node_ids = lambda: everyone if shapes else everyone[:3]
    bare = ArrayRecord(initial(Dense).to_numpy_ndarrays())
    FedFD(model=MODELS, proxy=PROXY, fraction_evaluate=0.0).start(grid, bare, 2)
    assert shapes[3] == [(3, 4), (4, 6), (4,)]


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize(
    ("samples", "expected"), [(4, [[0, 1], [2, 0]]), (100, [[0, 1, 2], [0, 1, 2]])]
)
def test_each_round_goes_on_in_the_proxy(form, samples, expected):
    class Watched(Dense):
        def forward(self, inputs):
            if torch.is_grad_enabled() and (inputs == inputs[0, 0]).all():
                taken[-1].append(int(inputs[0, 0]))
            return super().forward(inputs)

    taken = []
    batches = [{"img": torch.full((size, 6), float(n))} for n, size in enumerate([2, 2, 2, 1])]
    strategy = FedFD(model=Watched, proxy=form(batches), distill={"samples": samples})
    grid = nodes_with([Dense, Dense])
    strategy.start(grid, initial(Dense), 2, evaluate_fn=lambda *_: taken.append([]))
    assert taken[:2] == expected


@pytest.mark.parametrize(
    ("nodes", "arguments", "message"),
    [
        (MODELS, {"model": None}, r"as in FedFD\(model=\[Net, SmallNet\], proxy=loader\)"),
        (MODELS, {"proxy": None}, r"as in FedFD\(model=\[Net, SmallNet\], proxy=loader\)"),
        (MODELS, {"model": [Dense()]}, "Pass the class"),
        (MODELS, {"model": [Dense, Dense]}, "List each model once"),
        (MODELS, {"model": [Dense, Narrow]}, r"102.*Add it to model=\[\.\.\.\]"),
        ([Dense, Narrow], {}, r"None of the 2 nodes has model\[2\] \(Filters\)"),
        (MODELS, {"model": MODELS[::-1]}, r"whole state_dict of model\[0\] \(Filters\)"),
        (MODELS, {"proxy": []}, "`proxy` yields no batch"),
        (MODELS, {"proxy": "cifar100"}, "as a DataLoader"),
        (MODELS, {"proxy": [torch.zeros(4, 5)]}, r"does not fit model\[0\]"),
        (MODELS, {"proxy": PROXY.split(1)}, "fewer than two examples"),
        (MODELS, {"distill": {"shift": 2}}, "'shift' has no effect"),
        (MODELS, {"distill": {"rate": 2}}, "Unknown key 'distill.rate'"),
        (MODELS, {"sub_models": "fedrolex"}, "Leave out sub_models"),
        (MODELS, {"strategy": CCVR()}, "'ccvr' cannot be combined with FedFD"),
        ([partial(nn.Linear, 6, 3)] * 2, {"model": partial(nn.Linear, 6, 3)}, "its head alone"),
    ],
)
def test_misuse_is_refused_before_training(nodes, arguments, message):
    grid = nodes_with(nodes)
    with pytest.raises(InputError, match=message):
        FedFD(**{"model": MODELS, "proxy": PROXY} | arguments).start(grid, initial(Dense), 1)
    assert not grid.has_trained


def test_nodes_without_attach_or_with_another_model_in_their_handler_are_named():
    strategy = FedFD(model=MODELS, proxy=PROXY)
    with pytest.raises(InputError, match=r"call fedmeadow\.client\.attach"):
        strategy.start(nodes_with(MODELS, attached=False), initial(Dense), 5)
    grid = nodes_with(MODELS, in_handlers=[Dense] * 3)
    with pytest.raises(RunError, match=r"No node could train model\[1\].*handlers must make"):
        strategy.start(grid, initial(Dense), 5)
    assert sum(sent.metadata.message_type == "train" for sent, _ in grid.calls) == 3


def test_alignment_counts_the_filters_whose_signs_turn():
    grid = nodes_with([Filters, Dense, Filters])
    final = initial(Filters)
    net = loaded(Filters, final)
    for parameter in net.body[0].parameters():
        parameter.data[0] *= -1
        parameter.data[1] += 0.3
    found = measure_alignment(
        grid, ArrayRecord(net.state_dict()), final, model=Filters, examples=64
    )
    inputs = torch.cat([inputs for n in (0, 2) for inputs, _ in batches_of(n)[:2]])[:, None]
    signs = net.body[0](inputs).sign() * loaded(Filters, final).body[0](inputs).sign()
    assert found["agreement"] == pytest.approx(signs.mean().item())
    assert (found["misaligned"], found["layers"]) == (0.5, {"body.0": 0.5})
    assert not any("statistics" in reply.content for _, reply in grid.calls)


@pytest.mark.parametrize(
    ("model", "arrays", "message"),
    [
        (Dense, Dense, "measures convolutions, and the model has none"),
        (Narrow, Narrow, "No node has this model"),
        (Filters, Dense, "must be the model's whole state_dict"),
    ],
)
def test_alignment_refuses_what_it_cannot_measure(model, arrays, message):
    grid = nodes_with([Dense, Filters])
    with pytest.raises(InputError, match=message):
        measure_alignment(grid, initial(arrays), initial(arrays), model=model)
