"""Through `connect`, what a Strategy puts into a message is applied or refused."""

import json

import pytest
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as flower
from helpers import QUICK, assert_close, assert_same, quick_run, weights

from fedmeadow.client.app import app as client_app
from fedmeadow.client.training.shared_plan import settings_for
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError, PrivacyError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.messages import TrainRequest
from fedmeadow.server import connect
from fedmeadow.server.grids.inline import InlineGrid
from fedmeadow.strategies import CCVR, FedAvg
from fedmeadow.strategies.experiment import make_settings

SMALL = {"data.limit": 200, "rounds": 1, "train.batch-size": 10}


def trained(strategy, tmp_path, changes=None, **configs):
    settings = QUICK | SMALL | (changes or {})
    grid = connect(InlineGrid(client_app, 1), None, settings, state_folder=tmp_path / "state")
    records = {name: ConfigRecord(config) for name, config in configs.items()}
    return wire.from_record(strategy.start(grid, grid.initial_arrays(), 1, **records).arrays)


def run_with(tmp_path, changes):
    quick_run(tmp_path / "run", SMALL | {"method": "fedavg"} | changes)
    return weights(tmp_path / "run")


def test_flowers_fedprox_trains_with_the_proximal_term(tmp_path):
    expected = run_with(tmp_path, {"method": "fedprox", "fedprox.mu": 10.0})
    assert_close(trained(flower.FedProx(proximal_mu=10.0), tmp_path), expected)
    wrapped = trained(CCVR(flower.FedProx(proximal_mu=10.0), samples=100), tmp_path)
    backbone = [name for name in expected if name.startswith("backbone.")]
    assert_close({k: wrapped[k] for k in backbone}, {k: expected[k] for k in backbone})


@pytest.mark.parametrize("strategy", [flower.FedAvg, FedAvg], ids=["Flower's", "ours"])
def test_a_rounds_config_trains_as_the_same_keys_of_the_experiment_do(strategy, tmp_path):
    config = {"learning_rate": 0.1, "local-epochs": 2, "batch_size": 25, "momentum": 0.5}
    same = {"train.lr": 0.1, "train.epochs": 2, "train.batch-size": 25, "train.momentum": 0.5}
    assert_close(trained(strategy(), tmp_path, train_config=config), run_with(tmp_path, same))


def test_a_secure_round_gets_its_config_too(tmp_path):
    secure = {"privacy.secure": True}
    config = {"lr": 0.1, "proximal-mu": 1.0}
    same = {"train.lr": 0.1, "method": "fedprox", "fedprox.mu": 1.0}
    found = trained(FedAvg(), tmp_path, secure, train_config=config)
    assert_same(found, run_with(tmp_path, secure | same))


@pytest.mark.parametrize("strategy", [flower.FedAvg, FedAvg], ids=["Flower's", "ours"])
@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ({"train_config": {"dropout": 0.5}}, "ignore 'dropout'"),
        ({"train_config": {"lr": -1.0}}, "'lr' cannot be applied"),
        ({"train_config": {"lr": 0.1, "learning-rate": 0.2}}, "'learning-rate' sets lr a second"),
        ({"train_config": {"proximal-mu": "high"}}, "'proximal-mu' cannot be applied"),
        ({"evaluate_config": {"threshold": 0.3}}, "ignore 'threshold'"),
    ],
)
def test_any_other_key_is_refused_by_name(strategy, configs, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trained(strategy(), tmp_path, **configs)


def test_flowers_client_side_privacy_is_refused_since_no_client_would_clip(tmp_path):
    private = flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 1.0, 0.1, 4)
    with pytest.raises(InputError, match="'clipping_norm', which no mod applies"):
        trained(private, tmp_path)


def test_a_model_under_another_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="the record 'weights'"):
        trained(flower.FedAvg(arrayrecord_key="weights"), tmp_path)


def test_a_site_that_does_not_allow_fedprox_refuses_the_proximal_term(sites, tmp_path):
    nodes = InlineGrid(client_app, len(sites.data))
    for context, (name, data) in zip(nodes._contexts.values(), sites.data.items(), strict=True):
        state = str(tmp_path / "state")
        context.node_config = {"name": name, "data": str(data), "state": state, "methods": "ccvr"}
    grid = connect(nodes, None, QUICK | {"partition.clients": 3}, state_folder=tmp_path / "state")
    with pytest.raises(RunError, match="does not allow the method 'fedprox'"):
        FedAvg().start(
            grid, grid.initial_arrays(), 1, train_config=ConfigRecord({"proximal-mu": 1})
        )


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"privacy.epsilon": 4.0}, {"epochs": 50}, "privacy budget was laid out"),
        ({}, {"threads": 1000}, r"cannot change train\.threads"),
    ],
)
def test_a_client_holds_a_request_to_its_limits_itself(changes, settings, message):
    experiment = make_settings(read_tables(None, QUICK | changes))
    request = TrainRequest(model={}, round=1, settings=json.dumps(settings))
    with pytest.raises((InputError, PrivacyError), match=message):
        settings_for(experiment, request)


@pytest.mark.parametrize(("settings", "steps"), [({"epochs": 2}, 0), ({"lr": 0.1}, 7)])
def test_a_rounds_epochs_replace_the_experiments_steps(settings, steps):
    experiment = make_settings(read_tables(None, QUICK | {"train.steps": 7}))
    request = TrainRequest(model={}, round=1, settings=json.dumps(settings))
    assert settings_for(experiment, request).steps == steps
