"""CCVR and the closed-form head, after any Strategy, on a user's own ClientApp."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import message_size_mod
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian, FedProx
from helpers import QUICK, mlp, quick_run, weights
from own_apps import (
    Net,
    RecordingGrid,
    add_handlers,
    attached_app,
    balanced_accuracy,
    batches_of,
    examples,
    initial,
    load_data,
    loaded,
    train,
)
from torch.utils.data import DataLoader, TensorDataset

from fedmeadow.client import attach
from fedmeadow.client.worker import ClientData, Worker
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.strategies import CCVR, LDA, FedLoGe
from fedmeadow.strategies.components.heads.class_statistics import Pooled
from fedmeadow.strategies.experiment import make_experiment

QuickCCVR = partial(CCVR, samples=300, lr=0.03)


@pytest.fixture
def pooled(monkeypatch):
    """The totals that the finishes get."""
    totals = []
    wrap = Pooled.of
    monkeypatch.setattr(Pooled, "of", lambda sums, kind: totals.append(sums) or wrap(sums, kind))
    return totals


@pytest.mark.parametrize(
    ("method", "trainer", "bias"),
    [
        (QuickCCVR, FedProx(proximal_mu=0.01), True),
        (QuickCCVR, FedAdam(), False),
        (LDA, FedMedian(), True),
        (LDA, None, False),
    ],
)
def test_the_new_head_loads_into_the_users_class_and_serves_the_rare_classes(method, trainer, bias):
    model = partial(Net, bias=bias)
    grid = RecordingGrid(attached_app(model))
    result = method(trainer, model=model).start(grid, initial(model), num_rounds=3)
    scores = result.evaluate_metrics_clientapp
    assert list(result.arrays) == list(model().state_dict())
    assert {array.dtype for array in result.arrays.values()} == {"float32"}
    assert balanced_accuracy(loaded(model, result.arrays)) == pytest.approx(scores[4]["accuracy"])
    assert scores[4]["accuracy"] > max(scores[3]["accuracy"] + 0.1, 0.7)


def test_a_strategys_own_start_runs_the_rounds_or_is_refused():
    class Halving(FedAvg):
        def start(self, grid, initial_arrays, num_rounds, **others):
            result = super().start(grid, initial_arrays, num_rounds, **others)
            self.halved = result.arrays["hidden.weight"].numpy() / 2
            result.arrays["hidden.weight"] = Array(self.halved)
            return result

    own = Halving()
    result = LDA(own, model=Net).start(RecordingGrid(attached_app()), initial(), num_rounds=2)
    np.testing.assert_array_equal(result.arrays["hidden.weight"].numpy(), own.halved)
    assert list(result.evaluate_metrics_clientapp) == [1, 2, 3]
    assert result.evaluate_metrics_clientapp[3]["accuracy"] > 0.7
    with pytest.raises(InputError, match=r"has its own `start`.*evaluate_fn"):
        FedLoGe(own, model=Net)


def test_the_closed_form_head_is_that_of_the_pooled_features():
    start = initial()
    result = LDA(model=Net).start(RecordingGrid(attached_app()), start, num_rounds=0)
    batches = [batch for node in range(3) for batch in batches_of(node)]
    inputs, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    features = loaded(Net, start).features(inputs).detach().double().numpy()
    means = np.stack([features[labels == label].mean(0) for label in range(3)])
    centred = features - means[labels]
    covariance = centred.T @ centred / (len(labels) - 3)
    covariance += 0.1 * covariance.diagonal().mean() * np.eye(12)
    weight = means @ np.linalg.inv(covariance)
    fitted = wire.from_record(result.arrays)
    np.testing.assert_allclose(fitted["out.weight"], weight, atol=1e-4)
    np.testing.assert_allclose(fitted["out.bias"], -(weight * means).sum(1) / 2, atol=1e-4)
    np.testing.assert_array_equal(fitted["hidden.weight"], start["hidden.weight"].numpy())


@pytest.mark.parametrize("method", [LDA, QuickCCVR])
def test_a_single_logit_gets_the_difference_of_the_rows_that_two_would_get(method):
    def data(context):
        inputs, labels = examples([60, 6, 0], seed=context.node_id)
        return [(inputs, labels.float()[:, None])]

    def fitted(outputs):
        model = partial(torch.nn.Linear, 6, outputs)
        grid = RecordingGrid(attach(ClientApp(), model=model, data=data))
        zeros = ArrayRecord({name: 0 * tensor for name, tensor in model().state_dict().items()})
        result = method(model=model, fraction_evaluate=0).start(grid, zeros, num_rounds=0)
        return loaded(model, result.arrays)(examples([5, 5, 0], seed=0)[0])

    torch.testing.assert_close(fitted(1), fitted(2).diff())


def test_the_pooled_statistics_are_those_of_a_run(tmp_path, pooled):
    changes = {"rounds": 1, "ccvr.transform": "none", "ccvr.epochs": 1}
    quick_run(tmp_path, changes)
    trained = weights(tmp_path)
    experiment = make_experiment(read_tables(None, QUICK | changes))
    worker = Worker(RunSetup(start="", experiment=experiment), None)
    preprocessing = worker.model("", trained).preprocessing

    def data(context):
        name = f"client-{context.node_config['partition-id']}"
        held = ClientData(name, worker, tmp_path).examples("train")
        return [(preprocessing(held.inputs), held.labels)]

    model = partial(mlp, 10, 1)
    renamed = {k.removeprefix("backbone.").replace("head", "3"): a for k, a in trained.items()}
    grid = RecordingGrid(attached_app(model, data), nodes=4)
    strategy = CCVR(model=model, samples=10, epochs=1, fraction_evaluate=0)
    strategy.start(grid, wire.to_record(renamed), num_rounds=0)
    ours, attached = pooled
    assert ours["counts"].sum() > 1000
    for name in ("counts", "sums", "squares"):
        np.testing.assert_allclose(attached[name], ours[name], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_loader_that_shuffles_and_drops_gives_the_same_examples_in_each_pass(pooled, generator):
    def data(context):
        held = TensorDataset(*examples([20, 20, 20], seed=context.node_id))
        return DataLoader(held, batch_size=32, shuffle=True, drop_last=True, generator=generator)

    LDA(model=Net).start(RecordingGrid(attached_app(data=data)), initial(), num_rounds=0)
    assert pooled[0]["counts"].sum() == 3 * 32


def test_a_class_that_nobody_holds_is_never_predicted_and_the_loss_stays_finite():
    def data(context):
        return iter([examples([30, 30, 0], seed=context.node_id)])

    result = LDA(model=Net).start(RecordingGrid(attached_app(data=data)), initial(), num_rounds=0)
    logits = loaded(Net, result.arrays)(examples([0, 0, 100], seed=0)[0])
    assert logits.isfinite().all()
    assert (logits.argmax(1) != 2).all()


def test_the_users_own_queries_and_mods_stay_whether_they_come_before_or_after():
    seen = []

    def watch(message, context, call_next):
        seen.append(message.metadata.message_type)
        return call_next(message, context)

    def own_query(message, context):
        return Message(RecordDict({"own": ConfigRecord({"node": 1})}), reply_to=message)

    app = ClientApp(mods=[watch, message_size_mod])
    app.query("ask")(own_query)
    attach(app, model=Net, data=load_data)
    app.query("keys")(own_query)
    grid = RecordingGrid(add_handlers(app))
    LDA(FedLoGe(steps=10), model=Net).start(grid, initial(), num_rounds=1)
    assert seen == [message.metadata.message_type for message, _ in grid.calls]
    assert not any(reply.has_error() for _, reply in grid.calls)
    messages = [Message(RecordDict(), 100, kind) for kind in ("query.ask", "query.keys")]
    assert [list(reply.content) for reply in grid.send_and_receive(messages)] == [["own"]] * 2


class OwnNumPyClient(NumPyClient):
    def __init__(self, context):
        self.batches = load_data(context)
        self.net = Net()

    def load(self, parameters):
        tensors = map(torch.tensor, parameters)
        self.net.load_state_dict(dict(zip(self.net.state_dict(), tensors, strict=True)))

    def fit(self, parameters, config):
        self.load(parameters)
        train(self.net, self.batches)
        arrays = [tensor.numpy() for tensor in self.net.state_dict().values()]
        return arrays, sum(len(labels) for _, labels in self.batches), {"note": "text"}

    def evaluate(self, parameters, config):
        self.load(parameters)
        return 0.0, 600, {"accuracy": balanced_accuracy(self.net)}


@pytest.mark.parametrize("as_list", [False, True])
def test_a_numpy_client_gives_the_model_that_handlers_give(as_list):
    def final(app, start):
        strategy = LDA(FedLoGe(FedProx(), steps=10), model=Net)
        return strategy.start(RecordingGrid(app), start, num_rounds=2)

    app = ClientApp(client_fn=lambda context: OwnNumPyClient(context).to_client())
    attach(app, model=Net, data=load_data, device="cpu")
    start = ArrayRecord(initial().to_numpy_ndarrays()) if as_list else initial()
    result, expected = final(app, start), final(attached_app(), initial())
    assert list(result.arrays) == list(start)
    for got, wanted in zip(result.arrays.values(), expected.arrays.values(), strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())
    assert result.evaluate_metrics_clientapp[3]["accuracy"] > 0.7
