"""The model, the data and the training loop, as in any PyTorch app for Flower."""

from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from fedmeadow.client import wrap_model

CLASSES = 10
NOISE = 0.5  # on pixels from -1 to 1. Clean digits are too easy to tell methods apart.
HELD_OUT = {"test": slice(0, 45), "validation": slice(45, 74)}  # of each class's images
TRAINING = slice(74, None)
MOST = 100  # training images of the commonest digit
FEWEST = 5  # and of the rarest
ALPHA = 0.3  # of the Dirichlet split. The lower it is, the more the nodes differ.

Example = dict[str, torch.Tensor]


class Net(nn.Module):
    """A small convolutional network for digits of 8 by 8 pixels."""

    def __init__(self, width: float = 1.0) -> None:
        super().__init__()
        channels = round(16 * width)
        self.conv1 = nn.Conv2d(1, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, 2 * channels, 3, padding=1)
        self.fc1 = nn.Linear(2 * channels * 4 * 4, 4 * channels)
        self.fc2 = nn.Linear(4 * channels, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        hidden = F.relu(self.conv1(images))
        hidden = F.max_pool2d(F.relu(self.conv2(hidden)), 2)
        return self.fc2(F.relu(self.fc1(hidden.flatten(1))))


@cache
def digits_by_class() -> list[list[Example]]:
    """Return scikit-learn's digits, with a noise and an order that no seed of a run changes."""
    rng = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    noisy = pixels / 8 - 1 + rng.normal(scale=NOISE, size=pixels.shape)
    images = torch.tensor(noisy, dtype=torch.float32).reshape(-1, 1, 8, 8)
    by_class: list[list[Example]] = [[] for _ in range(CLASSES)]
    for row in rng.permutation(len(labels)):
        by_class[labels[row]].append({"img": images[row], "label": torch.tensor(labels[row])})
    return by_class


@cache
def partition(nodes: int, seed: int) -> list[list[Example]]:
    """Deal a long tail of digits to the nodes, each of which gets its own mix of them."""
    rng = np.random.default_rng(seed)
    sizes = rng.permutation(np.geomspace(MOST, FEWEST, CLASSES).round().astype(int))
    pools = [digits[TRAINING] for digits in digits_by_class()]
    shares: list[list[Example]] = [[] for _ in range(nodes)]
    for pool, size in zip(pools, sizes, strict=True):
        owners = rng.choice(nodes, size, p=rng.dirichlet([ALPHA] * nodes))
        for owner, row in zip(owners, rng.permutation(len(pool)), strict=False):
            shares[owner].append(pool[row])
    for share in shares:
        if not share:
            share.append(max(shares, key=len).pop())
    return shares


def load_data(
    partition_id: int, num_partitions: int, batch_size: int, seed: int, held_out: str
) -> tuple[DataLoader, DataLoader]:
    """Return a node's training images, and held-out ones in the same mix of digits."""
    share = partition(num_partitions, seed)[partition_id]
    counts = np.bincount([example["label"] for example in share], minlength=CLASSES)
    own_test = []
    for digits, count in zip(digits_by_class(), counts, strict=True):
        pool = digits[HELD_OUT[held_out]]
        own_test += pool[: round(len(pool) * count / counts.max())]
    return DataLoader(share, batch_size, shuffle=True), DataLoader(own_test, 256)


def load_centralized_dataset(held_out: str) -> DataLoader:
    """Return equally many held-out images of each digit."""
    examples = [example for digits in digits_by_class() for example in digits[HELD_OUT[held_out]]]
    return DataLoader(examples, 256)


def train(net: nn.Module, trainloader: DataLoader, epochs: int, lr: float, device: str) -> float:
    """Train the model, and return its mean loss."""
    net = wrap_model(net)
    net.to(device).train()
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    running_loss = 0.0
    for _ in range(epochs):
        for batch in trainloader:
            images = batch["img"].to(device)
            labels = batch["label"].to(device)
            optimizer.zero_grad()
            loss = criterion(net(images), labels)
            (loss + net.extra_loss(labels)).backward()
            optimizer.step()
            running_loss += loss.item()
    return running_loss / (epochs * len(trainloader))


@torch.no_grad()
def test(net: nn.Module, testloader: DataLoader, device: str) -> float:
    """Return the model's accuracy."""
    net.to(device).eval()
    correct = 0
    for batch in testloader:
        predicted = net(batch["img"].to(device)).argmax(1).cpu()
        correct += int((predicted == batch["label"]).sum())
    return correct / len(testloader.dataset)
