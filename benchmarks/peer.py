"""What the other entrants share: ordinary PyTorch, with none of FedMeadow's code.

Each is run as SCRIPT FOLDER [CHOICES]. The folder holds the workload, with its images normalised
in advance, and takes the entrant's seconds a round and its last weights.
"""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def two_convolutions(num_classes: int = 10, in_channels: int = 3) -> nn.Module:
    """Return the CNN of pfl's CIFAR-10 benchmark."""
    return nn.Sequential(
        *(nn.Conv2d(in_channels, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten(), nn.Linear(64 * 14 * 14, 128)),
        *(nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, num_classes)),
    )


def make_model(name: str, pool_first: bool = False) -> nn.Module:
    """Return a workload's model. `pool_first` pools before the ReLU, as FedMeadow does."""
    if name == "peer:two_convolutions":
        return two_convolutions()
    if name == "resnet18":
        from torchvision.models import resnet18

        model: nn.Module = resnet18(num_classes=10)
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
        return model
    between = [nn.MaxPool2d(2), nn.ReLU()] if pool_first else [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5), *between, nn.Conv2d(32, 64, 5), *between),
        *(nn.Flatten(), nn.Linear(1600, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


@cache
def workload(folder: str) -> dict[str, Any]:
    """`model`, `clients`, `cohort`, `batch`, `lr`, `rounds`, `every`, `workers` and `device`."""
    return dict(json.loads((Path(folder) / "workload.json").read_text()))


@cache
def partitions(folder: str) -> list[tuple[Tensor, Tensor]]:
    """Return each client's images and labels."""
    return list(zip(_load(folder, "images"), _load(folder, "labels"), strict=True))


def tests(folder: str) -> tuple[Tensor, Tensor]:
    """Return the test images and their labels."""
    return _load(folder, "test-images"), _load(folder, "test-labels")


def _load(folder: str, name: str) -> Tensor:
    return torch.from_numpy(np.load(f"{folder}/{name}.npy")).to(workload(folder)["device"])


def start(folder: str, file: str = "start.npz", pool_first: bool = False) -> nn.Module:
    """Return the model with the weights from which every entrant begins."""
    model = make_model(workload(folder)["model"], pool_first)
    arrays = map(torch.from_numpy, np.load(Path(folder) / file).values())
    model.load_state_dict(dict(zip(model.state_dict(), arrays, strict=True)))
    return model.to(workload(folder)["device"])


def hand_in(folder: str, ends: list[float], arrays: list[Any] | None) -> None:
    """Store the rounds' seconds and the last weights. `ends` are when the rounds ended."""
    (Path(folder) / "seconds.json").write_text(json.dumps([b - a for a, b in pairwise(ends)]))
    if arrays:
        np.savez(Path(folder) / "end.npz", *arrays)
