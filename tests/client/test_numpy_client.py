"""The client through Flower's own NumPyClient interface."""

import pytest
from flwr.app import Context, RecordDict
from flwr.common import EvaluateIns, FitIns, GetParametersIns, parameters_to_ndarrays
from helpers import QUICK, assert_close, quick_run, tiny_model, weights

from fedmeadow.client import MeadowClient
from fedmeadow.common.errors import InputError


def node(number=0):
    return Context(1, 100, {"partition-id": number}, RecordDict(), {})


def test_fit_and_evaluate_give_what_a_run_with_that_one_client_gives(tmp_path):
    changes = {"method": "fedavg", "partition.clients": 1, "rounds": 2}
    summary = quick_run(tmp_path, changes)
    context = node()

    def client():
        return MeadowClient.of(context, overrides=QUICK | changes).to_client()

    parameters = client().get_parameters(GetParametersIns({})).parameters
    for _ in range(2):
        fitted = client().fit(FitIns(parameters, {}))
        parameters = fitted.parameters
    arrays = zip(tiny_model().state_dict(), parameters_to_ndarrays(parameters), strict=True)
    assert_close(dict(arrays), weights(tmp_path), atol=1e-5)
    assert fitted.num_examples == summary["clients"][0]["samples"]
    scores = client().evaluate(EvaluateIns(parameters, {})).metrics
    assert scores["accuracy"] == summary["accuracy"]


def test_a_key_in_the_config_of_fit_is_applied_or_refused():
    client = MeadowClient.of(node(), overrides=QUICK)
    start = client.get_parameters({})

    def distance(config):
        return abs(client.fit(start, {"server_round": 1} | config)[0][0] - start[0]).sum()

    assert distance({"lr": 0.001}) < distance({"proximal_mu": 5.0}) < distance({})
    with pytest.raises(InputError, match="would ignore 'rate'"):
        distance({"rate": 0.1})


@pytest.mark.parametrize(
    ("number", "changes", "cause"),
    [(4, {}, "from 0 to 3"), (0, {"privacy.secure": True}, "would not hold")],
)
def test_a_client_that_cannot_be_made_is_refused(number, changes, cause):
    with pytest.raises(InputError, match=cause):
        MeadowClient.of(node(number), overrides=QUICK | changes)
