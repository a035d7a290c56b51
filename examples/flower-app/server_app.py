"""An ordinary ServerApp. Only its Strategy depends on the method."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from methods import choose_strategy
from task import Net, load_centralized_dataset, test

app = ServerApp()


def run(grid: Grid, context: Context) -> dict[str, float]:
    """Train, and return the final model's accuracy on all digits and at the nodes."""
    config = context.run_config
    torch.manual_seed(config["seed"])
    model = Net()
    strategy = choose_strategy(context)
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(model.state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    balanced = test(model, load_centralized_dataset(config["held-out"]), "cpu")
    at_nodes = result.evaluate_metrics_clientapp
    return {"balanced_accuracy": balanced, **at_nodes[max(at_nodes)]}


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the method of the run config, and print its scores."""
    for name, value in run(grid, context).items():
        print(f"Final {name}: {value:.4f}")
