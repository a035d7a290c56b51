"""What an attached node keeps to itself, and what it says when something must change."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as FixedClipping
from flwr.serverapp.strategy import FedAvg
from own_apps import (
    Net,
    RecordingGrid,
    add_handlers,
    attached_app,
    batches_of,
    examples,
    initial,
    load_data,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from fedmeadow.client import attach
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.messages import QueryRequest
from fedmeadow.strategies import CCVR, LDA, FedFD, FedLoGe
from fedmeadow.strategies.course import UnfinishedError

ONE_PASS = iter(batches_of(0))


def with_data(data):
    return attach(add_handlers(ClientApp()), model=Net, data=data)


def never_predicted(result):
    return np.flatnonzero(result.arrays["out.bias"].numpy() == -1e4).tolist()


@pytest.mark.parametrize(
    ("app", "cure"),
    [
        (add_handlers(ClientApp()), r"call fedmeadow\.client\.attach"),
        (ClientApp(client_fn=lambda context: None), r"call fedmeadow\.client\.attach"),
        (
            with_data(lambda context: load_data(context) if context.node_id != 101 else []),
            "101: `d",
        ),
        (with_data(lambda context: iter([])), "yields no batch"),
        (with_data(lambda context: ONE_PASS), "Make a new one in each call"),
        (with_data(lambda context: (DataLoader([]), DataLoader([]))), "only the one for training"),
        (with_data(lambda context: [DataLoader([]), 5]), "only the one for training"),
        (with_data(lambda context: {"train": DataLoader([])}), "only the one for training"),
        (with_data(lambda context: [(torch.zeros(2, 2, 3), [0, 1])]), "`data` must do the same"),
        (with_data(lambda context: None), "must return batches"),
        (with_data(lambda context: [(torch.zeros(2, 6), [0, 3])]), "from 0 to 2"),
        (attached_app(lambda: Net(bias=False)), "not the one that attach was given: 'out.bias'"),
        (attached_app(min_nodes=4), "fewer than 4 nodes"),
        (
            attach(ClientApp(mods=[LocalDpMod(1.0, 1.0, 1.0, 1e-5)]), model=Net, data=load_data),
            r"give it to @app\.train",
        ),
    ],
)
def test_a_node_that_is_not_ready_says_what_to_change_before_any_training(app, cure):
    grid = RecordingGrid(app)
    with pytest.raises(InputError, match=cure):
        CCVR(FedAvg(), model=Net).start(grid, initial())
    assert not grid.has_trained


def no_head():
    return nn.Sequential(nn.Linear(6, 3), nn.ReLU())


@pytest.mark.parametrize(
    ("strategy", "model", "nodes", "cure"),
    [
        (FedLoGe(model=no_head), no_head, 3, "End it in one"),
        (FixedClipping(CCVR(model=Net), 1.0, 1.0, 3), Net, 3, r"as in CCVR\(other, model=Net\)"),
        (FedLoGe(), Net, 3, "as in model=Net"),
        (CCVR(model=no_head), Net, 3, "not the whole state_dict"),
        (CCVR(model=Net, transform="tukey"), Net, 3, "Leave that option out"),
        (CCVR(model=Net, secure=False), Net, 3, r"attach\(\.\.\., secure=False\)"),
        (CCVR(model=Net, min_available_nodes=1), Net, 1, "two or more nodes"),
    ],
)
def test_a_strategy_that_cannot_work_says_so_before_any_training(strategy, model, nodes, cure):
    grid = RecordingGrid(attached_app(model), nodes)
    with pytest.raises(InputError, match=cure):
        strategy.start(grid, initial(model))
    assert not grid.has_trained


def test_a_method_that_runs_the_head_itself_refuses_a_single_logit():
    model = partial(nn.Linear, 6, 1)
    app = attach(ClientApp(), model=model, data=lambda context: [examples([3, 3], seed=0)])
    for strategy in (FedLoGe(model=model), FedFD(model=model, proxy=torch.zeros(4, 6))):
        with pytest.raises(InputError, match="serves only CCVR and LDA"):
            strategy.start(RecordingGrid(app), initial(model))


def test_wrong_arguments_are_refused_at_once():
    for data in (batches_of(0), examples, lambda: batches_of(0)):
        with pytest.raises(InputError, match="data=lambda context"):
            attach(ClientApp(), model=Net, data=data)
    with pytest.raises(InputError, match="missing a required argument: 'context'"):
        CCVR(model=lambda context: Net())
    for model in (Net(), nn.Linear, lambda inputs, classes: nn.Linear(inputs, classes)):
        with pytest.raises(InputError, match="as in model=lambda: Net"):
            attach(ClientApp(), model=model, data=load_data)
    with pytest.raises(InputError, match="attached already"):
        attach(attached_app(), model=Net, data=load_data)
    with pytest.raises(InputError, match="min-nodes"):
        attached_app(min_nodes=1)


def test_by_default_only_masked_words_leave_and_the_floor_is_on_the_total():
    grid = RecordingGrid(attached_app())
    assert never_predicted(LDA(model=Net).start(grid, initial(), num_rounds=0)) == []
    sent = {key for _, reply in grid.calls for key in reply.content.array_records}
    assert sent == {wire.MASKED}
    assert [list(context.state) for context in grid.contexts] == [["fedmeadow.head"]] * 3
    four_in_all = with_data(lambda context: [examples([9, 9, 2], context.node_id)])
    assert never_predicted(LDA(model=Net).start(RecordingGrid(four_in_all, 2), initial(), 0)) == [2]


def resampled_and_augmented(inputs, labels):
    def augment(pairs):
        batch, classes = map(torch.stack, zip(*pairs, strict=True))
        return batch + 0.1 * torch.randn_like(batch), classes

    sampler = WeightedRandomSampler(1 / labels.bincount()[labels], 60)
    return DataLoader(TensorDataset(inputs, labels), 8, sampler=sampler, collate_fn=augment)


def repeated(inputs, labels):
    return zip(inputs.repeat(9, 1).split(7), labels.repeat(9).split(7), strict=True)


@pytest.mark.parametrize("loader", [resampled_and_augmented, repeated])
def test_an_example_that_is_drawn_many_times_counts_once_for_the_floor(loader):
    app = with_data(lambda context: loader(*examples([9, 9, 1], context.node_id)))
    assert never_predicted(LDA(model=Net).start(RecordingGrid(app), initial(), 0)) == [2]


@pytest.mark.parametrize(("terms", "options"), [({"min_count": 5}, {}), ({"secure": False},) * 2])
def test_a_nodes_floor_holds_whatever_the_server_asks(terms, options, caplog):
    grid = RecordingGrid(attached_app(**terms))
    result = LDA(model=Net, min_count=1, **options).start(grid, initial(), num_rounds=0)
    assert never_predicted(result) == [2]
    assert "8 of 8 of class 2" in caplog.text


@pytest.mark.parametrize(
    "question", ["statistics", "class sizes", "class counts", "BatchNorm statistics"]
)
def test_a_server_that_skips_the_meeting_gets_nothing_in_the_clear(question):
    request = QueryRequest(model={}, question=question, parts='{"ccvr": {}}')
    content = RequestEncoder(FrozenArrays()).encode(request)
    grid = RecordingGrid(attached_app())
    [reply] = grid.send_and_receive([Message(content, 100, "query.fedmeadow_ask")])
    assert "only in a secure sum" in reply.error.reason


def test_a_node_answers_no_method_that_could_go_round_its_floor():
    request = QueryRequest(model={}, question="logits", parts='{"fedmd": {}}')
    content = RequestEncoder(FrozenArrays()).encode(request)
    grid = RecordingGrid(attached_app(secure=False))
    [reply] = grid.send_and_receive([Message(content, 100, "query.fedmeadow_ask")])
    assert "answers no question of 'fedmd'" in reply.error.reason


def test_a_failed_finish_keeps_the_trained_model_for_another_try():
    def data(context):
        if grid.has_trained and not is_mended:
            raise OSError("The disk is gone.")
        return load_data(context)

    is_mended = False
    grid = RecordingGrid(with_data(data))
    with pytest.raises(UnfinishedError, match="The disk is gone") as caught:
        LDA(model=Net).start(grid, initial(), num_rounds=2)
    is_mended = True
    resumed = LDA(model=Net).start(grid, caught.value.result.arrays, num_rounds=0)
    assert resumed.arrays == LDA(model=Net).start(grid, initial(), num_rounds=2).arrays


def failing_in_round_2(message, context, call_next):
    config = message.content.config_records.get("config", {})
    if message.metadata.message_type == "train" and config["server-round"] == 2:
        raise OSError("The disk is busy.")
    return call_next(message, context)


def test_a_round_without_a_reply_loses_no_training():
    app = attach(add_handlers(ClientApp(mods=[failing_in_round_2])), model=Net, data=load_data)
    result = LDA(FedAvg(), model=Net).start(RecordingGrid(app), initial(), num_rounds=3)
    flowers = FedAvg().start(RecordingGrid(app), initial(), num_rounds=3)
    trained, expected = (each.arrays["hidden.weight"].numpy() for each in (result, flowers))
    np.testing.assert_allclose(trained, expected, atol=1e-6)
    with pytest.raises(UnfinishedError, match=r"round 2.*The disk is busy") as caught:
        FedLoGe(model=Net, steps=1).start(RecordingGrid(app), initial(), num_rounds=3)
    assert list(caught.value.result.train_metrics_clientapp) == [1]
    assert caught.value.result.arrays != initial()


def test_the_finish_takes_the_nodes_that_are_there_at_the_end(caplog):
    def data(context):
        if context.node_id == 100 and grid.has_trained:
            raise OSError("The disk is gone.")
        return [examples([0, 0, 9] if context.node_id == 103 else [9, 9, 0], context.node_id)]

    grid = RecordingGrid(with_data(data), nodes=4)
    grid.get_node_ids = lambda: [100, 101, 102, 103][: 4 if grid.has_trained else 3]
    result = LDA(model=Net, fraction_evaluate=0).start(grid, initial(), num_rounds=1)
    assert never_predicted(result) == []
    assert "Left out: 100: OSError: The disk is gone" in caplog.text
