"""The client through Flower's own NumPyClient interface."""

from flwr.common import EvaluateIns, FitIns, GetParametersIns, parameters_to_ndarrays
from helpers import QUICK, assert_close, quick_run, weights

from fedmeadow.client.numpy_client import MeadowClient
from fedmeadow.client.worker import ClientData, Worker
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.protocol.handshake import RunSetup
from fedmeadow.strategies.experiment import make_experiment


def test_fit_and_evaluate_give_what_a_run_with_that_one_client_gives(tmp_path):
    changes = {"method": "fedavg", "partition.clients": 1, "rounds": 1}
    summary = quick_run(tmp_path, changes)
    setup = RunSetup(start="", experiment=make_experiment(read_tables(None, QUICK | changes)))
    client = MeadowClient(
        ClientData("client-0", worker := Worker(setup, None), tmp_path)
    ).to_client()
    start = client.get_parameters(GetParametersIns({})).parameters
    fitted = client.fit(FitIns(start, {"server-round": 1}))
    names, arrays = worker.model("", {}).state_dict(), parameters_to_ndarrays(fitted.parameters)
    assert_close(dict(zip(names, arrays, strict=True)), weights(tmp_path))
    assert fitted.num_examples == summary["clients"][0]["samples"]
    scores = client.evaluate(EvaluateIns(fitted.parameters, {})).metrics
    assert scores["accuracy"] == summary["accuracy"]
