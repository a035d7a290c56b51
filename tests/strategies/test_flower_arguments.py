"""Flower's usual arguments on our Strategies, and Flower's Strategies inside FedPW."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from helpers import QUICK, assert_close, scripted_grid
from torch import nn

from fedmeadow.client.app import app as client_app
from fedmeadow.common.arrays import Layout, Role, unnamed_statistics
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.server import connect
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.strategies import CCVR, FedAvg, FedPW

ZERO = {"w": np.zeros(4, np.float32)}
MOVES = np.float32([[4, -1, 2, 0.5], [3, 2, -0.5, 1], [1, 0.25, 3, -2]]) / 10
LOSSES = (0.5, 1.0, 2.0)


def final(strategy, grid, model=ZERO, rounds=1):
    return wire.from_record(strategy.start(grid, wire.to_record(model), rounds).arrays)


def listening_grid(nodes, heard, arrays="arrays", config="config"):
    """Node n adds n to the model, and weighs n + 0.5. Each notes its messages in `heard`."""
    app = ClientApp()

    @app.train()
    @app.evaluate()
    def reply(message, context):
        number = context.node_config["partition-id"]
        kind = message.metadata.message_type
        heard.append((kind, number, dict(message.content[config])))
        metrics = {"num-examples": 1, "share": number + 0.5, "train_loss": 1.0 + number}
        content = RecordDict({"metrics": MetricRecord(metrics)})
        if kind == "train":
            model = wire.from_record(message.content[arrays])
            content[arrays] = wire.to_record({"w": model["w"] + number})
        return Message(content, reply_to=message)

    return InlineGrid(app, nodes)


def test_other_keys_and_a_fractional_weight_give_what_flower_gives():
    keys = {"arrayrecord_key": "net", "configrecord_key": "cfg", "weighted_by_key": "share"}
    ours, theirs = (
        kind(**keys).start(listening_grid(3, [], "net", "cfg"), wire.to_record(ZERO), 1)
        for kind in (FedAvg, flower.FedAvg)
    )
    assert_close(wire.from_record(ours.arrays), {"w": [(1.5 + 2 * 2.5) / 4.5] * 4})
    for metrics in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert dict(getattr(ours, metrics)[1]) == pytest.approx(dict(getattr(theirs, metrics)[1]))


@pytest.mark.parametrize("inner", [lambda: None, FedAvg, flower.FedAvg])
def test_the_fewest_nodes_and_the_functions_for_metrics_apply(inner):
    def count(contents, key):
        return MetricRecord({"replies": sum(content["metrics"][key] for content in contents)})

    strategy = FedPW(
        inner(),
        fraction_train=0.1,
        fraction_evaluate=0.1,
        min_train_nodes=3,
        min_evaluate_nodes=4,
        train_metrics_aggr_fn=count,
        evaluate_metrics_aggr_fn=count,
    )
    result = strategy.start(listening_grid(6, []), wire.to_record(ZERO), 1)
    assert result.train_metrics_clientapp[1]["replies"] == 3
    assert "train_loss" not in result.train_metrics_clientapp[1]
    assert dict(result.evaluate_metrics_clientapp[1]) == {"replies": 4}


def test_arguments_that_cannot_apply_are_refused(tmp_path):
    private = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1.0, 1.0, 2)
    with pytest.raises(InputError, match="would never hear of fraction_train"):
        CCVR(private, fraction_train=0.5)
    grid = connect(InlineGrid(client_app), None, QUICK, state_folder=tmp_path)
    with pytest.raises(InputError, match="asks for 5 clients, and the experiment has 4"):
        FedAvg(min_train_nodes=5).start(grid, grid.initial_arrays(), 1)


def test_the_wrapped_strategy_draws_the_nodes_and_its_config_reaches_them():
    class Decaying(flower.FedProx):
        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] /= server_round
            return super().configure_train(server_round, arrays, config, grid)

    heard = []
    strategy = FedPW(Decaying(proximal_mu=0.25, fraction_train=0.5, fraction_evaluate=0.0))
    config = ConfigRecord({"lr": 1.0})
    strategy.start(listening_grid(6, heard), wire.to_record(ZERO), 2, train_config=config)
    got = [(kind, config["lr"], config["proximal-mu"]) for kind, _, config in heard]
    assert got == [("train", 1.0, 0.25)] * 3 + [("train", 0.5, 0.25)] * 3


def moving(number, arrays, _):
    """The moves do not depend on the model, so neither does FedPW's aggregate of them."""
    moved = {"w": arrays["w"] + MOVES[number], "n.running_var": arrays["n.running_var"] / 2}
    return moved, 10, {"train_loss": LOSSES[number]}


def adaptive(second_moment, beta=0.9, corrected=False):
    """Reddi et al. (2021), with Flower's default rate and floor."""

    def steps(deltas):
        first = second = 0
        for number, delta in enumerate(deltas, start=2):
            first = beta * first + (1 - beta) * delta
            second = second_moment(second, delta**2)
            correction = (1 - 0.99**number) ** 0.5 / (1 - 0.9**number) if corrected else 1
            yield 0.1 * correction * first / (second**0.5 + 1e-3)

    return steps


def with_momentum(deltas):
    velocity = 0
    for delta in deltas:
        velocity = 0.5 * velocity + delta
        yield 3 * velocity


@pytest.mark.parametrize(
    ("inner", "steps"),
    [
        (flower.FedProx(proximal_mu=0.1), list),
        (flower.FedAvgM(server_learning_rate=3.0, server_momentum=0.5), with_momentum),
        (flower.FedAdam(), adaptive(lambda v, d: 0.99 * v + 0.01 * d, corrected=True)),
        (flower.FedYogi(eta=0.1), adaptive(lambda v, d: v - 0.01 * d * np.sign(v - d))),
        (flower.FedAdagrad(), adaptive(lambda v, d: v + d, beta=0)),
    ],
)
def test_the_server_step_applies_to_fedpws_aggregate_and_spares_statistics(inner, steps):
    model = ZERO | {"n.running_var": np.ones(1, np.float32)}
    path = [final(FedPW(), scripted_grid(moving, 3), model, n)["w"] for n in range(4)]
    deltas = np.diff(np.float64(path), axis=0)
    assert not np.allclose(deltas[1], MOVES.mean(0), atol=0.01)
    got = final(FedPW(inner), scripted_grid(moving, 3), model, 3)
    np.testing.assert_allclose(got["w"], sum(steps(deltas)), atol=1e-5)
    assert got["w"].dtype == np.float32
    assert got["n.running_var"] == pytest.approx(1 / 8)


class OwnRule(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, list(replies)[:1])


@pytest.mark.parametrize(
    "inner", [flower.FedMedian(), flower.Krum(), flower.QFedAvg(0.1), OwnRule()]
)
def test_a_strategy_with_its_own_rule_is_refused(inner):
    with pytest.raises(InputError, match=f"cannot wrap {type(inner).__name__}, which has its own"):
        FedPW(CCVR(inner))


def test_a_wrapped_strategy_that_changes_the_model_is_refused():
    class Resetting(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            other = wire.to_record({"w": np.ones(4, np.float32)})
            return super().configure_train(server_round, other, config, grid)

    with pytest.raises(InputError, match="changes the model that it sends"):
        final(FedPW(Resetting()), listening_grid(2, []))


def test_flowers_fedprox_inside_fedpw_holds_our_own_clients_back(tmp_path):
    grid = connect(InlineGrid(client_app), None, QUICK, state_folder=tmp_path)
    start = wire.from_record(grid.initial_arrays())

    def distance(strategy):
        end = final(strategy, grid, start)
        return sum(np.square(end[name] - start[name]).sum() for name in start)

    held = distance(FedPW(flower.FedProx(proximal_mu=5.0), fraction_evaluate=0.0))
    assert held < 0.8 * distance(FedPW(fraction_evaluate=0.0))


def bare_list(module):
    return wire.from_record(ArrayRecord([t.numpy() for t in module.state_dict().values()]))


@pytest.mark.parametrize("counters", [True, False])
def test_statistics_are_found_in_a_bare_list(counters):
    module = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.Linear(4, 4),
        nn.BatchNorm1d(4, affine=not counters),
        nn.TransformerEncoderLayer(4, 2, 4),
        nn.LSTM(4, 4),
    )
    named = {k: t.numpy() for k, t in module.state_dict().items() if counters or t.ndim}
    bare = wire.from_record(ArrayRecord(list(named.values())))
    assert list(Layout.guess(bare).values()) == list(Layout.guess(named).values())
    assert len(unnamed_statistics(bare)) == 4


def test_fedpw_gives_a_bare_list_what_it_gives_a_state_dict(caplog):
    def script(number, arrays, round_):
        rng = np.random.default_rng([number, round_])
        moved = {k: a + rng.random(a.shape).astype(a.dtype) for k, a in arrays.items()}
        return moved, 10, {"train_loss": LOSSES[number]}

    module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))
    named = wire.from_record(ArrayRecord(module.state_dict()))
    results = [final(FedPW(), scripted_grid(script, 3), m, 3) for m in (named, bare_list(module))]
    for first, second in zip(results[0].values(), results[1].values(), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-6)
    assert Layout.guess(results[1])["5"] is Role.STATISTIC
    assert "arrays 4, 5 are taken for BatchNorm's statistics" in caplog.text
