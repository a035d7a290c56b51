"""A simulated run's accuracy without each class's strongest or weakest features.

FedLoGe's authors argue that a class's weak features are noise. Here a class's features are ranked
by the size of their mean over its training examples, and its row of the head ignores some of them.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedmeadow import api
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.server.job import stored_experiment
from fedmeadow.server.store.run_folder import RunFolder

SHARES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)


@torch.no_grad()
def main() -> None:
    """Print a line for each share of the features."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    model = api.load_model(run)
    federation = build_federation(stored_experiment(RunFolder(run)))
    pool = federation.pool

    def features_of(split: str) -> tuple[Tensor, Tensor]:
        rows = np.concatenate([getattr(client, split) for client in federation.clients.values()])
        features = model.extract(torch.from_numpy(pool.inputs(rows)))
        return features, torch.from_numpy(pool.labels[rows])

    trained, trained_labels = features_of("train")
    tested, labels = features_of("test")
    weight = model.head.get_parameter("weight")
    whole = weight.clone()
    means = torch.stack([trained[trained_labels == label].mean(0) for label in range(len(whole))])
    weakest_first = means.abs().argsort(1)

    def accuracy_without(features: Tensor) -> float:
        weight.copy_(whole.scatter(1, features, 0.0))
        return float((model.classify(tested).argmax(1) == labels).float().mean())

    for share in SHARES:
        count = round(share * whole.shape[1])
        weak = accuracy_without(weakest_first[:, :count])
        strong = accuracy_without(weakest_first.flip(1)[:, :count])
        print(f"{share:.0%} pruned: {weak:.1%} without the weakest, {strong:.1%} the strongest")


if __name__ == "__main__":
    main()
