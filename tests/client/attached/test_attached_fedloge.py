"""FedLoGe inside a user's own training loop."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import FedAvg
from helpers import assert_close, assert_same
from own_apps import (
    Net,
    RecordingGrid,
    add_handlers,
    attached_app,
    balanced_accuracy,
    batches_of,
    initial,
    load_data,
    loaded,
)
from torch import nn
from torch.nn import functional as F

from fedmeadow.client import attach, wrap_model
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import to_arrays
from fedmeadow.common.protocol import wire
from fedmeadow.strategies import CCVR, FedLoGe

QuickFedLoGe = partial(FedLoGe, steps=10)


def by_hand(model, start, frame, private, rounds):
    """The paper's three steps on each batch, then the mean by examples. It trains `private`."""
    state = start.to_torch_state_dict()
    sizes = [sum(len(labels) for _, labels in batches_of(node)) for node in range(3)]
    for _ in range(rounds):
        mean = dict.fromkeys(state, 0)
        for node, size in enumerate(sizes):
            net = model()
            net.load_state_dict(state)
            for inputs, labels in batches_of(node):
                features = net.features(inputs)
                steps = [
                    (net.hidden, features @ frame.T),
                    (net.out, net.out(features.detach())),
                    (private[node], private[node](features.detach())),
                ]
                for layer, logits in steps:
                    layer.zero_grad()
                    F.cross_entropy(logits, labels).backward()
                    for parameter in layer.parameters():
                        parameter.data -= 0.1 * parameter.grad
            mean = {k: mean[k] + v * size / sum(sizes) for k, v in net.state_dict().items()}
        state = mean
    return state


@pytest.mark.parametrize("bias", [True, False])
def test_the_global_and_the_personal_heads_are_those_of_a_separate_computation(bias, monkeypatch):
    personal = {}

    def keep(module, context):
        personal[context.node_config["partition-id"]] = to_arrays(module.state_dict())
        return {"node": context.node_config["partition-id"], "file": "personal.pt"}

    model = partial(Net, bias=bias)
    start = initial(model)
    # Every new layer starts alike, so that the private heads can be made here too.
    monkeypatch.setattr(nn.Linear, "reset_parameters", fill)
    strategy = QuickFedLoGe(model=model)
    grid = RecordingGrid(attached_app(model, personal=keep))
    result = strategy.start(grid, start, num_rounds=2)

    private = [nn.Linear(12, 3, bias) for _ in range(3)]
    state = by_hand(model, start, torch.tensor(strategy.parts[0].state["frame"]), private, rounds=2)
    realigned = state | {"out.weight": 1.7 * F.normalize(state["out.weight"])}
    assert_close(wire.from_record(result.arrays), to_arrays(realigned), atol=1e-5)
    for node, head in enumerate(private):
        lengths = head.weight.norm(dim=1, keepdim=True)
        own = {"out.weight": lengths * state["out.weight"] + head.weight}
        if bias:
            own["out.bias"] = state["out.bias"] + head.bias
        assert_close(personal[node], to_arrays(state | own), atol=1e-5)
        assert_same(
            wire.from_record(grid.contexts[node].state["fedmeadow.personal"]), personal[node]
        )
    assert result.evaluate_metrics_clientapp[3]["personal_node"] == 1


def fill(layer):
    for parameter in layer.parameters():
        parameter.data = torch.linspace(-0.2, 0.3, parameter.numel()).reshape(parameter.shape)


def test_no_reply_holds_the_private_head_even_if_the_wrapper_is_sent():
    def loop(net, batches):
        wrapped = wrap_model(net)
        assert len(list(wrapped.parameters())) == len(list(net.parameters())) + 2
        assert wrapped.state_dict().keys() == net.state_dict().keys()
        assert wrapped.hidden is net.hidden
        one_step(wrapped, wrapped, wrapped.extra_loss, batches)

    grid = RecordingGrid(attached_app(loop=loop))
    QuickFedLoGe(model=Net).start(grid, initial(), num_rounds=3)
    assert not any(reply.has_error() for _, reply in grid.calls)
    assert {key for key in grid.contexts[0].state if "private" in key} == {
        "fedmeadow.private.2",
        "fedmeadow.private.3",
    }


def one_step(runs, optimised, extra_loss, batches):
    inputs, labels = batches[0]
    optimiser = torch.optim.SGD(optimised.parameters(), lr=0.1)
    (F.cross_entropy(runs(inputs), labels) + extra_loss(labels)).backward()
    optimiser.step()


def nothing(_labels):
    return 0


@pytest.mark.parametrize(
    ("loop", "cure"),
    [
        (lambda net, data: one_step(net, net, nothing, data), r"add `net = .*wrap_model\(net\)`"),
        (lambda net, data: one_step(net, wrap_model(net), nothing, data), "run the wrapped model"),
        (lambda net, data: one_step(wrap_model(net), wrap_model(net), nothing, data), "Add `. net"),
        (
            lambda net, data: one_step(wrap_model(net), net, wrap_model(net).extra_loss, data),
            "Make it after",
        ),
    ],
)
def test_a_loop_that_leaves_a_piece_out_is_told_in_the_first_round(loop, cure):
    with pytest.raises(RunError, match=f"round 1.*{cure}"):
        QuickFedLoGe(model=Net).start(RecordingGrid(attached_app(loop=loop)), initial(), 3)


def test_under_fedavg_the_wrapper_changes_nothing():
    def final(loop):
        result = FedAvg().start(RecordingGrid(attached_app(loop=loop)), initial(), num_rounds=2)
        return wire.from_record(result.arrays)

    def wrapped(net, batches):
        net = wrap_model(net)
        one_step(net, net, net.extra_loss, batches)

    assert_close(final(wrapped), final(lambda net, data: one_step(net, net, nothing, data)))


def test_a_node_that_never_trained_fits_its_own_head_on_the_shared_backbone():
    personal = []
    app = attached_app(personal=lambda module, _context: personal.append(module))
    strategy = QuickFedLoGe(model=Net, fraction_train=0.1)
    shared = loaded(Net, strategy.start(RecordingGrid(app), initial(), num_rounds=1).arrays)
    assert len(personal) == 3
    for module in personal:
        assert torch.equal(module.hidden.weight, shared.hidden.weight)
        assert not torch.equal(module.out.weight, shared.out.weight)


def test_a_mod_that_expects_one_model_gets_no_second_record():
    class Private(ClientApp):
        def train(self):
            return super().train(mods=[LocalDpMod(100.0, 1e-6, 1.0, 1e-5)])

    grid = RecordingGrid(attach(add_handlers(Private()), model=Net, data=load_data))
    result = QuickFedLoGe(model=Net).start(grid, initial(), num_rounds=1)
    assert np.allclose(np.linalg.norm(result.arrays["out.weight"].numpy(), axis=1), 1.7)


class Deep(nn.Module):
    """It has BatchNorm, dropout, a last log_softmax and a type and a device of its own."""

    def __init__(self, **kind):
        super().__init__()
        self.head = nn.Linear(12, 3, **kind)
        self.body = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1))
        self.body.to(**kind)

    def forward(self, inputs):
        return self.head(self.body(inputs.to(self.head.weight))).log_softmax(1).cpu()


no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("dtype", "device"),
    [(torch.float32, "cpu"), (torch.float64, "cpu"), pytest.param(None, "cuda", marks=no_cuda)],
)
def test_batchnorm_dropout_autocast_and_other_types_go_through_every_step(dtype, device):
    def loop(net, batches):
        wrapped = wrap_model(net)
        net.to(device)
        optimiser = torch.optim.Adam(wrapped.parameters(), lr=0.02)
        for inputs, labels in batches:
            with torch.autocast(device, torch.bfloat16):
                loss = F.nll_loss(wrapped(inputs), labels)
            optimiser.zero_grad()
            (loss + wrapped.extra_loss(labels).cpu()).backward()
            optimiser.step()

    def score(module, _context):
        return {"accuracy": balanced_accuracy(module)}

    model = partial(Deep, dtype=dtype)
    app = add_handlers(ClientApp(), model, loop=loop)
    attach(app, model=model, data=load_data, personal=score)
    strategy = CCVR(QuickFedLoGe(fraction_train=0.5), model=model, samples=100, lr=0.03)
    result = strategy.start(RecordingGrid(app), initial(model), num_rounds=1)
    final = result.arrays.to_torch_state_dict()
    assert [a.dtype for a in final.values()] == [a.dtype for a in model().state_dict().values()]
    trained, finished = result.evaluate_metrics_clientapp.values()
    assert balanced_accuracy(loaded(model, result.arrays)) > trained["accuracy"] + 0.1
    assert finished["personal_accuracy"] > trained["accuracy"]
