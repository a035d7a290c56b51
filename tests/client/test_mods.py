"""Flower's mods, and a user's own, around our client."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from flower_runs import flwr_run
from flwr.app import Error, Message
from flwr.client import mod as legacy
from flwr.clientapp import mod as stock
from flwr.serverapp import strategy as flower
from helpers import QUICK, assert_same

from fedmeadow.client import make_client_app
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.server import connect
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.server.job import plan_job
from fedmeadow.server.run.course import execute
from fedmeadow.strategies import CCVR, FedAvg

ROOT = Path(__file__).parents[2]
SMALL = QUICK | {"data.limit": 300, "rounds": 1}
WITH_BATCHNORM = {"model.name": "convnet", "data.image-size": 16, "data.limit": 100}


def clients(folder, mods, changes=None):
    nodes = InlineGrid(make_client_app(mods=mods))
    return connect(nodes, None, SMALL | (changes or {}), state_folder=folder)


def trained(strategy, grid):
    return wire.from_record(strategy.start(grid, grid.initial_arrays(), 1).arrays)


def update(strategy, grid):
    start = wire.from_record(grid.initial_arrays())
    end = trained(strategy, grid)
    return np.concatenate([(end[name] - start[name]).ravel() for name in start])


def test_the_size_mods_log_each_clients_messages_and_change_nothing(tmp_path, caplog):
    def result(folder, mods):
        return trained(CCVR(samples=100), clients(folder, mods, {"privacy.secure": True}))

    sizes = [stock.message_size_mod, stock.arrays_size_mod]
    assert_same(result(tmp_path / "a", sizes), result(tmp_path / "b", []))
    assert caplog.text.count("Outgoing message size") >= 3 * 4
    assert "Total array elements sent" in caplog.text


def test_in_a_whole_run_a_mod_sees_each_clients_own_update(tmp_path):
    seen = []

    def watch(message, context, call_next):
        reply = call_next(message, context)
        if message.metadata.message_type == "train":
            seen.append(list(reply.content["arrays"]) == list(message.content["arrays"]))
        message.content.get("arrays", {}).clear()  # which must not reach the next client
        return reply

    job = plan_job(None, SMALL | {"method": "fedavg"}, tmp_path / "run", resume=False)
    execute(InlineGrid(make_client_app(mods=[watch])), job, lambda _event: None)
    assert seen == [True] * 4


def test_local_dp_clips_each_update_and_adds_its_noise(tmp_path):
    def moved(sensitivity):
        mod = stock.LocalDpMod(0.01, sensitivity, epsilon=1.0, delta=1e-5)
        grid = clients(tmp_path, [mod], {"partition.scheme": "iid"})
        return update(FedAvg(), grid)

    assert 0.005 < np.linalg.norm(moved(0.0)) <= 0.01
    each = 0.01 * np.sqrt(2 * np.log(1.25e5))
    assert moved(0.01).std() == pytest.approx(each / 4**0.5, rel=0.1)


@pytest.mark.parametrize("changes", [{}, {"model.tune": "head"}])
def test_local_dp_goes_with_batchnorm_and_with_frozen_arrays(tmp_path, caplog, changes):
    grid = clients(tmp_path, [stock.LocalDpMod(1.0, 0.2, 1.0, 1e-5)], WITH_BATCHNORM | changes)
    start = wire.from_record(grid.initial_arrays())
    end = trained(FedAvg(fraction_evaluate=0.0), grid)
    assert "Left out" not in caplog.text
    variances = [name for name in end if name.endswith("running_var")]
    assert all((end[name] >= 0).all() for name in variances)
    assert np.array_equal(end[variances[0]], start[variances[0]]) == bool(changes)
    assert (end["head.weight"] - start["head.weight"]).std() > 0.3


@pytest.mark.parametrize("inner", [FedAvg, flower.FedAvg])
def test_the_clipping_mods_serve_flowers_wrappers(tmp_path, inner):
    fixed = flower.DifferentialPrivacyClientSideFixedClipping(inner(), 0.0, 0.01, 4)
    grid = clients(tmp_path, [stock.fixedclipping_mod])
    assert 0 < np.linalg.norm(update(fixed, grid)) <= 0.01
    adaptive = flower.DifferentialPrivacyClientSideAdaptiveClipping(
        inner(), 1e-9, 4, initial_clipping_norm=0.01, clipped_count_stddev=1e-6
    )
    grid = clients(tmp_path, [stock.adaptiveclipping_mod])
    assert 0 < np.linalg.norm(update(adaptive, grid)) <= 0.01
    assert abs(np.log(adaptive.clipping_norm / 0.01)) == pytest.approx(0.2 * 0.5, rel=1e-3)


def test_mods_that_do_not_go_with_the_run_are_refused_at_once(tmp_path):
    local = [stock.LocalDpMod(1.0, 1.0, 1.0, 1e-5)]
    with pytest.raises(InputError, match="'ccvr' also sends statistics"):
        trained(CCVR(), clients(tmp_path, local))
    with pytest.raises(RunError, match=r"LocalDpMod cannot change an update that privacy\.secure"):
        clients(tmp_path, local, {"privacy.secure": True})
    with pytest.raises(InputError, match="fixedclipping_mod needs 'clipping_norm'"):
        trained(FedAvg(), clients(tmp_path, [stock.fixedclipping_mod]))


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (legacy.secagg_mod, r"Set privacy\.secure"),
        (legacy.secaggplus_mod, r"Set privacy\.secure"),
        (legacy.fixedclipping_mod, r"Import it from flwr\.clientapp\.mod"),
        (legacy.adaptiveclipping_mod, r"Import it from flwr\.clientapp\.mod"),
        (legacy.LocalDpMod(1.0, 1.0, 1.0, 1e-5), r"Import it from flwr\.clientapp\.mod"),
        (stock.LocalDpMod, "A mod is a function or an object"),
    ],
)
def test_a_mod_that_can_never_work_is_refused_when_the_app_is_made(mod, message):
    with pytest.raises(InputError, match=message):
        make_client_app(mods=[mod])


def raises(message, context, call_next):
    raise OSError("no licence")


def returns_an_error(message, context, call_next):
    # As in Flower's own mods, it replies to the reply, which a SuperLink would never deliver.
    return Message(Error(1, "no licence"), reply_to=call_next(message, context))


def returns_nothing(message, context, call_next):
    call_next(message, context)


@pytest.mark.parametrize(
    ("mod", "reason"),
    [
        (raises, "OSError: no licence"),
        (returns_an_error, "no licence"),
        (returns_nothing, "returns_nothing must return a Message"),
    ],
)
def test_a_mods_failure_is_the_clients_reply(tmp_path, mod, reason):
    with pytest.raises(RunError, match=f"No usable reply to round 1.*{reason}"):
        trained(FedAvg(), clients(tmp_path, [stock.message_size_mod, mod]))


@pytest.mark.processes
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "expected"), [("fedavg", "completed"), ("ccvr", "'ccvr' also sends statistics")]
)
def test_local_dp_under_flwr_run_works_or_says_why_not(tmp_path, method, expected):
    app = tmp_path / "app"
    app.mkdir()
    (app / "blurred.py").write_text(
        "from flwr.clientapp.mod import LocalDpMod, message_size_mod\n"
        "from fedmeadow.client import make_client_app\n"
        "app = make_client_app(mods=[message_size_mod, LocalDpMod(1.0, 0.001, 4.0, 1e-5)])\n"
    )
    flower_app = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    del flower_app["fab-include"]
    flower_app["components"]["clientapp"] = "blurred:app"
    project = {"project": {"name": "blurred", "version": "1.0.0"}}
    (app / "pyproject.toml").write_text(
        tomli_w.dumps(project | {"tool": {"flwr": {"app": flower_app}}})
    )
    keys = f'method="{method}" rounds=1 data.limit=200 partition.clients=3'
    output = flwr_run(tmp_path, app, f'out="{tmp_path / "run"}" {keys}')
    summary = tmp_path / "run" / "summary.json"
    assert summary.exists(), output
    assert expected in summary.read_text()
