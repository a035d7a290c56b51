"""An ordinary ServerApp, with FedPW as its Strategy."""

from client_app import make_model
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedmeadow.strategies import FedPW  # in place of flwr.serverapp.strategy.FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run FedPW for the rounds of the run config."""
    rounds = int(context.run_config["rounds"])
    result = FedPW().start(grid, ArrayRecord(make_model().state_dict()), num_rounds=rounds)
    print(f"Final accuracy: {result.evaluate_metrics_clientapp[rounds]['accuracy']}")
