"""The Strategies in a user's own ServerApp, with stock clients or with ours."""

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideAdaptiveClipping,
    DifferentialPrivacyServerSideFixedClipping,
    FedMedian,
    Strategy,
)
from flwr.serverapp.strategy import FedAvg as FlowersFedAvg
from helpers import (
    QUICK,
    assert_close,
    assert_same,
    first_round,
    part,
    plain_plan,
    quick_run,
    random_examples,
    scripted_grid,
    tiny_model,
    weights,
)

from fedmeadow.client.app import app as client_app
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.common.training.loop import train
from fedmeadow.server import connect
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.strategies import CCVR, FedAvg
from fedmeadow.strategies.channel.clients import send, wait_for_nodes
from fedmeadow.strategies.composed import ComposedStrategy

ZERO = {"w": np.zeros(2, np.float32)}


def final(strategy, grid, model=ZERO, rounds=1):
    return wire.from_record(strategy.start(grid, wire.to_record(model), rounds).arrays)


@pytest.mark.parametrize("order", [1, -1])
def test_batchnorm_means_are_weighted_and_counters_stay_integers(order):
    model = {"n.running_mean": np.zeros(1, np.float32), "n.num_batches_tracked": np.array(0)}
    replies = [(0.0, 2, 10), (4.0, 7, 30)][::order]

    def script(number, arrays, _):
        mean, batches, examples = replies[number]
        return dict(zip(arrays, [np.float32([mean]), np.array(batches)], strict=True)), examples, {}

    expected = {"n.running_mean": np.float32([3]), "n.num_batches_tracked": np.array(7)}
    assert_same(final(FedAvg(), scripted_grid(script, 2), model), expected)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (({"w": np.float32([1, np.nan])}, 5), "'w' holds NaN"),
        (({"w": np.float32([1, 3e38])}, 5), "too large"),
        (({"w": np.ones(3, np.float32)}, 5), "has shape (3,)"),
        (({"w": np.array(["a", "b"])}, 5), "not numbers"),
        (({}, 5), "'w' is missing"),
        ((ZERO, -5), "reports -5 examples"),
        ((ZERO, 0), "no training examples"),
        (None, "TypeError"),
    ],
)
def test_a_bad_reply_is_dropped_and_named(reply, reason):
    def script(number, arrays, _):
        return (*reply, {}) if number == 1 else ({"w": arrays["w"] + number}, 1, {})

    grid, strategy = scripted_grid(script, 3), FedAvg()
    messages = strategy.configure_train(1, wire.to_record(ZERO), ConfigRecord(), grid)
    arrays, _ = strategy.aggregate_train(1, grid.send_and_receive(messages))
    assert wire.from_record(arrays)["w"].tolist() == [1, 1]
    [(name, why)] = first_round([], grid, ZERO)[1].participation.failures.items()
    assert name == str(grid.get_node_ids()[1])
    assert reason in why


def test_with_every_client_empty_the_run_fails_with_the_reason():
    with pytest.raises(RunError, match=r"round 1.*no training examples"):
        final(FedAvg(), scripted_grid(lambda _, arrays, __: (arrays, 0, {}), 3))


@pytest.mark.parametrize("sizes", [[40], [5, 15, 20]])
def test_one_full_batch_step_each_equals_one_central_step(sizes):
    examples, ends = random_examples(40), np.cumsum([0, *sizes])

    def script(number, arrays, _):
        model = tiny_model().adopt(arrays)
        train(model, examples[ends[number] : ends[number + 1]], plain_plan())
        return model.arrays(), sizes[number], {}

    central, grid = tiny_model(), scripted_grid(script, len(sizes))
    federated = final(FedAvg(min_available_nodes=1), grid, central.arrays(), rounds=3)
    train(central, examples, plain_plan(epochs=3))
    assert_close(federated, central.arrays())


def noisy(number, arrays, round_):
    rng = np.random.default_rng([number, round_])
    return {"w": arrays["w"] + rng.normal(size=2).astype(np.float32)}, 10 + number, {}


def test_fedavg_agrees_with_flowers_own():
    ours, theirs = (
        kind().start(scripted_grid(noisy, 4), wire.to_record(ZERO), 3)
        for kind in (FedAvg, FlowersFedAvg)
    )
    assert isinstance(FedAvg(), Strategy)
    assert_close(wire.from_record(ours.arrays), wire.from_record(theirs.arrays))
    assert ours.evaluate_metrics_clientapp[3]["score"] == pytest.approx(2)


def test_shuffled_replies_give_the_same_bits():
    grid, results = scripted_grid(noisy, 9), []
    for seed in range(3):
        strategy = FedAvg()
        messages = strategy.configure_train(1, wire.to_record(ZERO), ConfigRecord(), grid)
        replies = grid.send_and_receive(messages)
        np.random.default_rng(seed).shuffle(replies)
        results.append(wire.from_record(strategy.aggregate_train(1, replies)[0]))
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("fedavgm", {"momentum": 0.5, "lr": 2.0}, 2 * (1 + 1.5)),
        ("fedavgm", {"momentum": 0.0}, 2.0),
        ("fedadam", {}, 0.01 * (0.1 / (0.1 + 1e-3) + 0.19 / (0.0199**0.5 + 1e-3))),
    ],
)
def test_server_steps_move_parameters_and_only_average_statistics(method, options, expected):
    model = {name: np.zeros(1, np.float32) for name in ("w", "still", "n.running_var")}

    def script(_, arrays, __):
        return {name: array + (name != "still") for name, array in arrays.items()}, 1, {}

    strategy = ComposedStrategy([part(method, **options)])
    got = final(strategy, scripted_grid(script, 2), model, rounds=2)
    assert_close(got, {"w": [expected], "still": [0], "n.running_var": [2]})


def test_a_late_reply_never_enters_a_later_round():
    grid = scripted_grid(lambda n, arrays, r: ({"w": arrays["w"] + 10.0**r * n}, 1, {}), 3)
    pull, slow, late = grid.pull_messages, grid.get_node_ids()[2], []

    def delaying(ids):
        for reply in pull(ids):
            if reply.metadata.src_node_id == slow and not late:
                late.append(reply)
            else:
                yield reply
        if late[0].metadata.reply_to_message_id in ids and strategy.accepted:
            yield late[0]

    grid.pull_messages, strategy = delaying, FedAvg()
    result = strategy.start(grid, wire.to_record(ZERO), 2, timeout=0.05)
    assert wire.from_record(result.arrays)["w"].tolist() == [5 + 100] * 2


def test_the_wait_for_nodes_is_bounded():
    with pytest.raises(RunError, match="Only 1 of 2 nodes"):
        wait_for_nodes(scripted_grid(noisy, 1), 2, seconds=0.01)
    assert list(send(scripted_grid(noisy, 1), [], None)) == []


def our_clients(tmp_path, nodes=1):
    return connect(InlineGrid(client_app, nodes), None, QUICK, state_folder=tmp_path / "state")


@pytest.mark.parametrize("nodes", [1, 3, 7])
@pytest.mark.sampled
def test_ccvr_in_a_users_serverapp_gives_the_runs_model_on_any_number_of_nodes(tmp_path, nodes):
    grid = our_clients(tmp_path, nodes)
    result = CCVR(FedAvg(fraction_train=0.5), samples=100).start(grid, grid.initial_arrays(), 3)
    summary = quick_run(tmp_path / "run", {"train.fraction": 0.5})
    assert_same(wire.from_record(result.arrays), weights(tmp_path / "run"))
    assert result.evaluate_metrics_clientapp[4]["accuracy"] == summary["accuracy"]


def test_ccvr_calibrates_after_one_of_flowers_strategies(tmp_path):
    grid = our_clients(tmp_path)
    result = CCVR(FedMedian(), samples=1000).start(grid, grid.initial_arrays(), 3)
    scores = result.evaluate_metrics_clientapp
    assert scores[4]["accuracy"] > scores[3]["accuracy"] + 0.1


@pytest.mark.parametrize(
    ("wrapper", "bound"),
    [
        (DifferentialPrivacyServerSideFixedClipping, {"clipping_norm": 0.01}),
        (
            DifferentialPrivacyServerSideAdaptiveClipping,
            {"initial_clipping_norm": 0.01, "clipped_count_stddev": 1.0},
        ),
    ],
)
def test_flowers_privacy_wrappers_clip_and_blur_our_fedavg(tmp_path, wrapper, bound):
    grid = our_clients(tmp_path)
    start = wire.from_record(grid.initial_arrays())

    def distance(strategy):
        moved = final(strategy, grid, start)
        return np.sqrt(sum(np.square(moved[name] - start[name]).sum() for name in start))

    def private(noise):
        return wrapper(FedAvg(), noise_multiplier=noise, num_sampled_clients=4, **bound)

    assert 0 < distance(private(1e-9)) <= 0.01 < distance(FedAvg())
    assert distance(private(1.0)) > 0.05
    calibrated = CCVR(private(1e-9), samples=1000)
    scores = calibrated.start(grid, grid.initial_arrays(), 1).evaluate_metrics_clientapp
    assert scores[2]["accuracy"] > scores[1]["accuracy"] + 0.1


def test_start_goes_through_the_methods_that_a_subclass_overrides(tmp_path):
    class Watched(CCVR):
        def aggregate_train(self, server_round, replies):
            seen.append(len(replies := list(replies)))
            return super().aggregate_train(server_round, replies)

    grid, seen = our_clients(tmp_path), []
    results = [kind(samples=100).start(grid, grid.initial_arrays(), 2) for kind in (Watched, CCVR)]
    assert seen == [4, 4]
    assert_same(*(wire.from_record(result.arrays) for result in results))
    assert results[0].evaluate_metrics_clientapp == results[1].evaluate_metrics_clientapp


def test_misuse_is_refused_before_training():
    with pytest.raises(InputError, match="cannot wrap FedMedian"):
        FedAvg(FedMedian())
    with pytest.raises(InputError, match=r"Did you mean 'ccvr\.min-count'"):
        CCVR(min_counts=2)
    with pytest.raises(InputError, match=r"fedmeadow\.server\.connect"):
        final(CCVR(), scripted_grid(noisy, 2))
