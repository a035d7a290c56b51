"""The baseline: FedAvg as Flower's own tutorials write it, with none of FedMeadow's code.

One node a client, Flower's FedAvg, fp32 and one thread a worker. It is given every fair
advantage: the images are normalised in advance and stay in memory, with no DataLoader.

Run by speed.py as: plain_flower.py FOLDER WORKERS ROUNDS. Prints each round's seconds as JSON.
"""

import json
import sys
import time
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import Tensor, nn

BATCH_SIZE = 50
LR = 0.02
client_app = ClientApp()


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


@cache
def load_partitions(folder: str) -> list[tuple[Tensor, Tensor]]:
    files = [np.load(file) for file in sorted(Path(folder).glob("*.npz"))]
    return [(torch.tensor(file["images"]), torch.tensor(file["labels"])) for file in files]


@client_app.train()
def train(message: Message, context: Context) -> Message:
    torch.set_num_threads(1)
    partitions = load_partitions(str(message.content["config"]["folder"]))
    images, labels = partitions[int(context.node_config["partition-id"])]
    model = make_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), lr=LR)
    for batch in torch.randperm(len(labels)).split(BATCH_SIZE):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def simulate(folder: str, workers: int, rounds: int) -> list[float]:
    clients = len(list(Path(folder).glob("*.npz")))
    ends: list[float] = []
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, _context: Context) -> None:
        FedAvg(fraction_evaluate=0.0, min_train_nodes=clients, min_available_nodes=clients).start(
            grid,
            ArrayRecord(make_model().state_dict()),
            rounds,
            train_config=ConfigRecord({"folder": folder}),
            evaluate_fn=lambda _round, _arrays: ends.append(time.perf_counter()),
        )

    run_simulation(
        server_app,
        client_app,
        clients,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
            "init_args": {"address": "local", "num_cpus": workers},
        },
    )
    return [end - start for start, end in pairwise(ends)]


if __name__ == "__main__":
    # By its module name, so that Ray's workers import it and keep their cache between messages.
    import plain_flower

    print(json.dumps(plain_flower.simulate(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
