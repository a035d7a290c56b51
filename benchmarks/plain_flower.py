"""FedAvg as Flower's own tutorials write it: one node a client, fp32, one thread a worker.

The images stay in memory and there is no DataLoader, but the step is ordinary PyTorch.
"""

import sys
import time

import peer
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn

client_app = ClientApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    """Train one client for one epoch."""
    torch.set_num_threads(1)
    folder = str(message.content["config"]["folder"])
    settings = peer.workload(folder)
    images, labels = peer.partitions(folder)[int(context.node_config["partition-id"])]
    model = peer.make_model(settings["model"]).to(settings["device"])
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), lr=settings["lr"])
    for batch in torch.randperm(len(labels)).split(settings["batch"]):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def simulate(folder: str) -> None:
    """Run the folder's workload, and hand in the result."""
    settings = peer.workload(folder)
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, _context: Context) -> None:
        ends: list[float] = []

        @torch.no_grad()
        def end_round(number: int, arrays: ArrayRecord) -> None:
            if number and settings["every"] and not number % settings["every"]:
                model = peer.start(folder).eval()
                model.load_state_dict(arrays.to_torch_state_dict())
                images, labels = peer.tests(folder)
                guesses = torch.cat([model(batch).argmax(1) for batch in images.split(1000)])
                print(f"Accuracy: {(guesses == labels).float().mean():.1%}")
            ends.append(time.perf_counter())

        result = FedAvg(
            fraction_train=settings["cohort"] / settings["clients"],
            fraction_evaluate=0.0,
            min_train_nodes=settings["cohort"],
            min_available_nodes=settings["clients"],
        ).start(
            grid,
            ArrayRecord(peer.start(folder).state_dict()),
            settings["rounds"],
            train_config=ConfigRecord({"folder": folder}),
            evaluate_fn=end_round,
        )
        peer.hand_in(folder, ends[1:], result.arrays.to_numpy_ndarrays())

    share = 1 / settings["workers"] if settings["device"] == "cuda" else 0.0
    run_simulation(
        server_app,
        client_app,
        settings["clients"],
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": share},
            "init_args": {"address": "local", "num_cpus": settings["workers"]},
        },
    )


if __name__ == "__main__":
    # By its module name, so that Ray's workers import it and keep their cache between messages.
    import plain_flower

    plain_flower.simulate(sys.argv[1])
