"""Runs several Strategies in turn on a user's own app, in one of Flower's simulations."""

import json
import sys
from functools import partial
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvgM, FedProx
from flwr.simulation import run_simulation
from own_apps import Net, attached_app, balanced_accuracy, examples, initial
from torch import nn

from fedmeadow.common.errors import InputError
from fedmeadow.strategies import CCVR, LDA, FedFD, FedLoGe, FedPW


def dense(width):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))


MIXED = [Net, partial(dense, 8), partial(dense, 4)]


def model_for(context):
    return MIXED[context.node_config["partition-id"]]() if "mixed" in context.state else Net()


def client_app():
    app = attached_app(
        model_for, personal=lambda module, _context: {"accuracy": balanced_accuracy(module)}
    )

    @app.query("mix")
    def take_another_model(message, context):
        context.state["mixed"] = ConfigRecord()
        return Message(RecordDict(), reply_to=message)

    return app


def outcome_of(result):
    arrays = {key: array.numpy().tolist() for key, array in result.arrays.items()}
    scores = result.evaluate_metrics_clientapp
    return {"arrays": arrays, "scores": dict(scores[max(scores)])}


def run_each(grid):
    """Return each Strategy's final arrays and scores, and what a wrong model is told."""
    usual = {"model": Net, "min_available_nodes": 3}
    strategies = {
        "ccvr": CCVR(FedProx(proximal_mu=0.01), samples=100, **usual),
        "lda": LDA(**usual),
        "fedloge": FedLoGe(steps=10, **usual),
        "fedpw": FedPW(FedAvgM(server_momentum=0.5), min_available_nodes=3),
    }
    outcomes = {}
    for name, strategy in strategies.items():
        outcomes[name] = outcome_of(strategy.start(grid, initial(), num_rounds=2))
    try:
        LDA(model=lambda: Net(bias=False)).start(grid, initial(lambda: Net(bias=False)))
    except InputError as error:
        outcomes["refusal"] = str(error)
    grid.send_and_receive([Message(RecordDict(), n, "query.mix") for n in grid.get_node_ids()])
    fedfd = FedFD(model=MIXED, proxy=examples([10, 10, 10], seed=7)[0])
    outcomes["fedfd"] = outcome_of(fedfd.start(grid, initial(), num_rounds=2))
    return outcomes


if __name__ == "__main__":
    server_app = ServerApp()

    @server_app.main()
    def main(grid, _context):
        Path(sys.argv[1]).write_text(json.dumps(run_each(grid)))

    private = {"address": "local", "num_cpus": 1}
    one_worker = {"client_resources": {"num_cpus": 1}, "init_args": private}
    run_simulation(server_app, client_app(), num_supernodes=3, backend_config=one_worker)
