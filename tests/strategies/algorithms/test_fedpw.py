from copy import deepcopy

import numpy as np
import pytest
from flwr.app import ConfigRecord
from helpers import (
    aggregate,
    assert_same,
    first_round,
    metrics,
    part,
    quick_run,
    scripted_grid,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

from fedmeadow.common.arrays import Layout
from fedmeadow.common.protocol import wire
from fedmeadow.strategies import FedPW
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.components.adaptive_weighting import advance, array_threads, consensus
from fedmeadow.strategies.components.parameter_adjustment import adjust, mask_rates, smallest

# The worked example, in the convention u = w - w_k. Our moves are w_k - w.
U = np.array([[4, -1, 2, 0.5], [3, 2, -0.5, 1], [1, 0.25, 3, -2]])
LOSSES = np.array([0.5, 1, 2])
LAMBDA = np.array([0.24812, 0.28247, 0.46941])
seeds = st.integers(0, 10_000)


def step(fedpw, moves, losses, names="abcdefghij"):
    updates = {
        n: (m, {"train_loss": loss}) for n, m, loss in zip(names, moves, losses, strict=False)
    }
    move, logs = aggregate([fedpw], updates)
    return move, logs.get("fedpw", {})


def values(log, key="weights"):
    return np.array(list(log[key].values()))


def adjusted(moves, *rest):
    return adjust(lambda place: moves[place].astype(float), moves.shape[1], *rest)


def spilled(moves):
    origin = {"first": np.zeros(1), "rest": np.zeros(moves.shape[1] - 1)}
    spill = Spill(origin, Layout.guess(origin), None)
    for number, move in enumerate(moves):
        spill.add(str(number), {"first": move[:1], "rest": move[1:]})
    return spill


def test_the_worked_example():
    assert consensus(spilled(-U))[0].tolist() == [39.5, 23.75, 22.8125]
    move, log = step(part("fedpw", consensus="product"), -U, LOSSES)
    np.testing.assert_allclose(values(log), LAMBDA, atol=1e-5)
    np.testing.assert_allclose(-move, LAMBDA @ U, atol=1e-4)  # the first round masks nothing

    rates = mask_rates(LOSSES, 0.5, 0.9)
    assert np.floor(4 * rates).tolist() == [3, 1, 0]
    expected = [3.59584, 1.06240, 1.40824, -0.65636]
    np.testing.assert_allclose(adjusted(U, values(log), rates, 0.5), expected, atol=1e-5)


@given(seeds)
def test_consensus_is_the_gram_matrixs_row_sums(seed):
    moves = np.random.default_rng(seed).normal(size=(5, 30))
    products, level = consensus(spilled(moves))
    np.testing.assert_allclose(products, (moves @ moves.T).sum(1))
    assert level == pytest.approx((moves.mean(0) ** 2).sum())


@given(seeds)
def test_a_long_update_gains_no_consensus_by_its_length(seed):
    rng = np.random.default_rng(seed)
    moves = rng.normal(size=(5, 30)) * 10 ** rng.uniform(-2, 2, size=(5, 1))
    products, _ = consensus(spilled(moves), unit=True)
    length = np.linalg.norm(moves, axis=1).mean()
    np.testing.assert_allclose(products / length**2, cosine_similarity(moves).sum(1), atol=1e-9)


def test_a_client_counts_by_the_root_of_its_size():
    updates = {f"c{n}": ([1.0, 2.0], {"train_loss": 1.0, "samples": n}) for n in (1, 4, 9)}
    _, logs = aggregate([part("fedpw")], updates)
    np.testing.assert_allclose(values(logs["fedpw"]), np.array([1, 2, 3]) / 6)


def test_with_everyone_present_a_track_is_plain_momentum_from_zero():
    rng, state, x, v = np.random.default_rng(0), {}, 0, 0
    for level in [1.0, *rng.uniform(0.2, 2, size=19)]:
        shares = rng.dirichlet(np.ones(4))
        v = (1 - 0.3 * level) * v + 0.3 * level * shares
        x = (x + v) / np.sum(x + v)
        np.testing.assert_allclose(advance(state, "t", list("abcd"), shares, level, 0.3), x)


def by_sorting(moves, weights_, rates, mean_rate):
    """Parameter adjustment with every update in memory, ranking by the columns' spread."""
    kept, size, lost = moves.copy(), moves.shape[1], []
    for row, rate in zip(kept, rates, strict=True):
        dropped = np.argsort(np.abs(row), kind="stable")[: int(rate * size)]
        lost += [np.abs(row[dropped]).mean()] if len(dropped) else []
        row[dropped] = 0
    move, units = weights_ @ kept, kept / np.linalg.norm(kept, axis=1, keepdims=True)
    held = np.flatnonzero(kept.any(0))
    spread = (units[:, held] / np.linalg.norm(units[:, held], axis=0)).std(0).round(12)
    agreed = held[np.argsort(spread, kind="stable")[: int(mean_rate * size)]]
    factor = 1 + np.mean(lost) / np.abs(move[agreed]).mean()
    move[agreed] *= factor if factor < 2 else 1
    return move, weights_ @ kept


@given(seeds)
def test_adjustment_equals_the_sorting_form_and_rescales_by_less_than_two(seed):
    rng = np.random.default_rng(seed)
    moves, weights_ = rng.normal(size=(6, 97)), rng.dirichlet(np.ones(6))
    rates = mask_rates(rng.uniform(0.5, 1, size=6), 0.3, 0.9)
    assert rates.mean() == pytest.approx(0.3)
    expected, unscaled = by_sorting(moves, weights_, rates, 0.3)
    move = adjusted(moves, weights_, rates, 0.3)
    np.testing.assert_allclose(move, expected)
    factors = move[unscaled != 0] / unscaled[unscaled != 0]
    assert 1 - 1e-9 < factors.min() <= factors.max() < 2


def test_ties_go_to_the_lower_index():
    assert smallest(np.array([2, 1, 0, 1, 1]), 3).tolist() == [0, 1, 1, 1, 0]


@given(seeds)
def test_with_clients_that_come_and_go(seed):
    """Weights stay on the simplex, absentees keep their state; order and loss scale do nothing."""
    rng = np.random.default_rng(seed)
    plain, shuffled, scaled = (part("fedpw") for _ in range(3))
    for _ in range(6):
        names = sorted(rng.choice(list("abcdefg"), rng.integers(2, 6), replace=False))
        moves, losses = rng.normal(size=(len(names), 20)), rng.uniform(0.1, 3, size=len(names))
        before = deepcopy(plain.state)
        move, log = step(plain, moves, losses, names)
        assert values(log).min() >= 0
        assert values(log).sum() == pytest.approx(1)
        absent = {k: a for k, a in before.items() if "/clients/" in k and k[-1] not in names}
        assert_same({key: plain.state[key] for key in absent}, absent)
        assert (step(shuffled, moves[::-1], losses[::-1], names[::-1])[0] == move).all()
        np.testing.assert_allclose(step(scaled, moves, 64 * losses, names)[0], move)


def test_a_latecomer_starts_at_an_equal_share():
    state = {"t/scalars": np.array([0.5, 1.0]), "t/clients/a": np.array([1.5, 2.0])}
    # b = 0.5, m = 0.75; V = (4/3, 1); X = (2.5, 1.75)
    shares = advance(state, "t", ["a", "new"], np.array([0.5, 0.5]), 1.0, 0.5)
    np.testing.assert_allclose(shares, [2.5 / 4.25, 1.75 / 4.25])


def twice(moves, losses, **options):
    """The second round's move and log, so that parameter adjustment is at work."""
    fedpw, moves = part("fedpw", **options), np.array(moves, dtype=float)
    step(fedpw, moves, losses)
    move, log = step(fedpw, moves, losses)
    assert np.isfinite(move).all()
    assert all(np.isfinite(array).all() for array in fedpw.state.values())
    return move, log


def test_a_mask_rate_of_zero_is_the_weighted_mean():
    move, log = twice(U, LOSSES, mask_rate=0.0)
    np.testing.assert_allclose(move, values(log) @ U)


def test_opposed_updates_get_no_negative_weight():
    _, log = step(part("fedpw", consensus="product"), [[1.0], [-3.0]], [1, 1])
    assert (values(log).tolist(), log["balance"]) == ([0, 1], 1)


@pytest.mark.parametrize("moves", [[[1, 2], [-1, -2]], [[1, 2], [1, 2]], [[0, 0], [0, 0]]])
def test_cancelling_and_identical_updates_get_equal_weights(moves):
    move, log = twice(moves, [1, 1], mask_rate=0.3)
    assert (values(log).tolist(), log["balance"]) == ([0.5, 0.5], 0.5)
    np.testing.assert_allclose(move, np.mean(moves, axis=0))


def test_the_momentum_rate_is_clipped_and_waits_for_a_positive_level():
    state, clients = {}, ["a", "b"]
    advance(state, "t", clients, np.array([0.5, 0.5]), 0.0, 0.3)
    advance(state, "t", clients, np.array([0.5, 0.5]), 2.0, 0.3)
    np.testing.assert_allclose(state["t/scalars"], [0.51, 2])
    assert advance(state, "t", clients, np.array([1.0, 0.0]), 1e9, 0.3).tolist() == [0.75, 0.25]


def test_a_zero_loss_hits_the_cap_and_erases_nobody():
    moves = np.tile(np.arange(1.0, 11), (4, 1))
    move, log = twice(moves, [0, 1, 1, 1], mask_rate=0.3, aw=False)
    np.testing.assert_allclose(values(log, "mask_rates"), [0.9, 0, 0, 0], atol=1e-7)
    assert move[-1] >= 10


def test_one_client_passes_through_and_leaves_the_state_alone():
    fedpw = part("fedpw")
    step(fedpw, U, LOSSES)
    before = deepcopy(fedpw.state)
    assert (step(fedpw, U[:1], LOSSES)[0] == U[0]).all()
    assert_same(fedpw.state, before)


def test_a_column_that_all_mask_and_a_client_that_did_not_move():
    moves = np.array([[0.1, 4, 2], [0.2, 4, -2], [0, 0, 0]])
    move = adjusted(moves, np.array([0.5, 0.5, 0]), np.full(3, 0.4), 0.4)
    np.testing.assert_allclose(move, [0, 4 * (1 + 0.1 / 4), 0])


def test_a_client_that_drops_nothing_does_not_disable_the_rescale():
    move = adjusted(np.array([[1.0, 4], [2, 4]]), np.full(2, 0.5), np.array([0.5, 0.1]), 0.5)
    np.testing.assert_allclose(move, [1, 4 * (1 + 1 / 4)])


def test_masks_are_per_tensor_and_spare_buffers():
    fedpw = part("fedpw", mask_rate=0.5)
    model = {k: np.zeros(2) for k in ("small", "large", "n.running_var")} | {"n.count": np.array(0)}
    moves = [
        dict(
            zip(
                model,
                [np.array([1e-3, 4e-3]), np.array([1.0, 4]), np.array([v, 9]), n],
                strict=True,
            )
        )
        for v, n in ((1.0, 3), (2.0, 7))
    ]
    updates = {"a": (moves[0], {"train_loss": 1.0}), "b": (moves[1], {"train_loss": 1.5})}
    aggregate([fedpw], updates, model=model)
    result, logs = aggregate([fedpw], updates, model=model)
    weights_ = values(logs["fedpw"])
    np.testing.assert_allclose(result["small"] * 1e3, result["large"])
    np.testing.assert_allclose(result["large"], [weights_[1], 5])
    np.testing.assert_allclose(result["n.running_var"], [weights_ @ [1, 2], 9])
    assert_same({"n": result["n.count"]}, {"n": np.array(7)})


def test_smoothed_rates_follow_the_loss_track():
    fedpw = part("fedpw", rates="smoothed", mask_rate=0.3)
    step(fedpw, U[:2], [1, 9])
    rates = values(step(fedpw, U[:2], [1, 1])[1], "mask_rates")
    assert rates[0] > rates[1]


def test_each_half_is_a_plug_in():
    updates = {
        name: (move, {"train_loss": loss, "samples": samples, "received-loss": loss, "lr": 1.0})
        for name, move, loss, samples in zip("abc", U, LOSSES, (1, 1, 2), strict=True)
    }
    alone = [part("fedpw", aw=False)]
    assert values(aggregate(alone, updates)[1]["fedpw"]).tolist() == [0.25, 0.25, 0.5]
    hosted, logs = aggregate([part("qfedavg"), *[part("fedpw", aw=False)]], updates)
    assert values(logs["fedpw"]).sum() < 1
    np.testing.assert_allclose(hosted, aggregate([part("qfedavg")], updates)[0])
    authors = part("fedpw", pa=False, consensus="product", **{"size-power": 0.0})
    stepped, _ = aggregate([part("fedavgm", lr=2.0), authors], updates)
    np.testing.assert_allclose(stepped, 2 * LAMBDA @ U, atol=1e-3)


@pytest.mark.parametrize("bad", [{}, {"train_loss": -1.0}, {"train_loss": float("nan")}])
def test_a_stock_client_without_a_usable_loss_is_dropped_and_named(bad):
    def script(number, arrays, _):
        return {"w": arrays["w"] + number}, 1, bad if number == 1 else {"train_loss": 1.0}

    grid, strategy = scripted_grid(script, 3), FedPW()
    messages = strategy.configure_train(1, wire.to_record({"w": np.zeros(2)}), ConfigRecord(), grid)
    _, record = strategy.aggregate_train(1, grid.send_and_receive(messages))
    _, result = first_round([part("fedpw")], grid, {"w": np.zeros(2)})
    [reason] = result.participation.failures.values()
    assert "train_loss" in reason
    assert 0 <= record["fedpw.balance"] <= 1


def test_a_run_logs_each_round_and_both_halves_off_is_fedavg(tmp_path):
    quick_run(tmp_path / "on", {"method": "fedprox+fedpw+fedadam", "train.fraction": 0.75})
    first, _, last = metrics(tmp_path / "on")
    assert list(last["fedpw"]["weights"]) == list(last["fedpw"]["mask_rates"]) == last["cohort"]
    assert not values(first["fedpw"], "mask_rates").any()
    assert values(last["fedpw"], "mask_rates").all()
    assert 0 <= last["fedpw"]["balance"] <= 1
    assert [file.name for file in (tmp_path / "on" / "checkpoint").iterdir()] == [
        "state.safetensors"
    ]

    quick_run(tmp_path / "off", {"method": "fedpw", "fedpw.aw": False, "fedpw.pa": False})
    quick_run(tmp_path / "fedavg", {"method": "fedavg"})
    for name, array in weights(tmp_path / "fedavg").items():
        np.testing.assert_allclose(weights(tmp_path / "off")[name], array, atol=1e-6)


@pytest.mark.parametrize("fraction_evaluate", [0.0, 1.0])
def test_stock_clients_need_not_evaluate_and_unnamed_arrays_get_a_warning(
    fraction_evaluate, caplog
):
    grid = scripted_grid(lambda _, a, __: ({"0": a["0"] + 1}, 1, {"train_loss": 1.0}), 2, False)
    strategy = FedPW(fraction_evaluate=fraction_evaluate)
    result = strategy.start(grid, wire.to_record({"0": np.zeros(1)}), 2)
    assert (wire.from_record(result.arrays)["0"], result.evaluate_metrics_clientapp) == (2, {})
    assert "the arrays have no names" in caplog.text
    assert ("No evaluate function" in caplog.text) == bool(fraction_evaluate)


@pytest.mark.parametrize("form", ["smooth", "a third zero", "few values", "sample misleads"])
def test_the_smallest_entries_are_those_of_a_stable_sort(form):
    sizes = np.random.default_rng(0).random(20_000)
    if form == "a third zero":
        sizes[sizes < 1 / 3] = 0
    elif form == "few values":
        sizes = sizes.round(1)
    elif form == "sample misleads":
        sizes[::61] += 5
    order = np.argsort(sizes, kind="stable")
    for count in (1, 3000, 6667, 15_000, 20_000):
        assert np.array_equal(np.flatnonzero(smallest(sizes, count)), np.sort(order[:count]))


def test_large_updates_give_the_same_bits_from_disk_and_are_read_twice(monkeypatch):
    moves = np.random.default_rng(0).normal(size=(3, 70_001))
    weights_ = np.array([0.2, 0.3, 0.5])
    rates = np.array([0.1, 0.3, 0.5])
    in_memory = consensus(spilled(moves), unit=True)
    units = moves / np.linalg.norm(moves, axis=1, keepdims=True)
    scaled = units * np.linalg.norm(moves, axis=1).mean()
    np.testing.assert_allclose(in_memory[0], scaled @ scaled.sum(0))

    monkeypatch.setattr("fedmeadow.strategies.aggregation.spill.MOST_IN_MEMORY", 0)
    on_disk = spilled(moves)
    counts = []
    read = on_disk._read
    monkeypatch.setattr(on_disk, "_read", lambda *where: counts.append(where[-1]) or read(*where))
    products, level = consensus(on_disk, unit=True)
    assert (products.tolist(), level) == (in_memory[0].tolist(), in_memory[1])
    assert sum(counts) == moves.size
    with array_threads() as threads:
        move = adjust(
            lambda place: on_disk.delta(str(place), "rest"),
            70_000,
            weights_,
            rates,
            0.3,
            threads.map,
        )
    on_disk.close()
    assert np.array_equal(move, adjusted(moves[:, 1:], weights_, rates, 0.3))
