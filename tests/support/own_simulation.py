"""Runs several Strategies in turn on a user's own app, in one of Flower's simulations."""

import json
import sys
from pathlib import Path

from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedProx
from flwr.simulation import run_simulation
from own_apps import Net, attached_app, balanced_accuracy, initial

from fedmeadow.common.errors import InputError
from fedmeadow.strategies import CCVR, LDA, FedLoGe


def client_app():
    return attached_app(personal=lambda module, _context: {"accuracy": balanced_accuracy(module)})


def run_each(grid):
    """Return each Strategy's final arrays and scores, and what a wrong model is told."""
    usual = {"model": Net, "min_available_nodes": 3}
    strategies = {
        "ccvr": CCVR(FedProx(proximal_mu=0.01), samples=100, **usual),
        "lda": LDA(**usual),
        "fedloge": FedLoGe(steps=10, **usual),
    }
    outcomes = {}
    for name, strategy in strategies.items():
        result = strategy.start(grid, initial(), num_rounds=2)
        arrays = {key: array.numpy().tolist() for key, array in result.arrays.items()}
        outcomes[name] = {"arrays": arrays, "scores": dict(result.evaluate_metrics_clientapp[3])}
    try:
        LDA(model=lambda: Net(bias=False)).start(grid, initial(lambda: Net(bias=False)))
    except InputError as error:
        outcomes["refusal"] = str(error)
    return outcomes


if __name__ == "__main__":
    server_app = ServerApp()

    @server_app.main()
    def main(grid, _context):
        Path(sys.argv[1]).write_text(json.dumps(run_each(grid)))

    private = {"address": "local", "num_cpus": 1}
    one_worker = {"client_resources": {"num_cpus": 1}, "init_args": private}
    run_simulation(server_app, client_app(), num_supernodes=3, backend_config=one_worker)
