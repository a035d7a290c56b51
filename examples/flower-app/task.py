"""The model, the data and the training loop, as in any PyTorch app for Flower."""

from functools import cache
from itertools import chain

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from fedmeadow.client import wrap_model

CLASSES = 10
HELD_OUT = {"test": slice(0, 45), "validation": slice(45, 74)}  # of each digit's images
TRAINING = slice(74, None)
NOISE = 0.8  # on pixels from -1 to 1. Clean digits are too easy to tell methods apart.
MOST = 2000  # training examples of the commonest digit
FEWEST = 20  # and of the rarest
EACH = 200  # held-out examples of every digit
ALPHA = 0.3  # of the Dirichlet split. The lower it is, the more the nodes differ.

Example = dict[str, torch.Tensor]


class Net(nn.Module):
    """A small convolutional network for digits of 8 by 8 pixels."""

    def __init__(self, width: float = 1.0) -> None:
        super().__init__()
        channels = round(16 * width)
        self.conv = nn.Conv2d(1, channels, 3, stride=2, padding=1)
        self.fc1 = nn.Linear(channels * 4 * 4, 4 * channels)
        self.fc2 = nn.Linear(4 * channels, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        hidden = F.relu(self.conv(images))
        return self.fc2(F.relu(self.fc1(hidden.flatten(1))))


def noisy_digits(digit: int, split: slice, count: int, rng: np.random.Generator) -> list[Example]:
    """Return examples from one split of scikit-learn's digits. An image recurs with new noise."""
    pixels, labels = load_digits(return_X_y=True)
    pool = np.random.default_rng(digit).permutation(pixels[labels == digit])[split]
    images = np.resize(rng.permutation(pool), (count, 1, 8, 8)) / 8 - 1
    noisy = torch.tensor(images + rng.normal(scale=NOISE, size=images.shape), dtype=torch.float32)
    return [{"img": image, "label": torch.tensor(digit)} for image in noisy]


@cache
def partition(nodes: int, seed: int) -> list[list[Example]]:
    """Deal a long tail of digits to the nodes, each of which gets its own mix of them."""
    rng = np.random.default_rng(seed)
    sizes = rng.permutation(np.geomspace(MOST, FEWEST, CLASSES).round().astype(int))
    shares: list[list[Example]] = [[] for _ in range(nodes)]
    for digit, size in enumerate(sizes):
        owners = rng.choice(nodes, size, p=rng.dirichlet([ALPHA] * nodes))
        for owner, example in zip(owners, noisy_digits(digit, TRAINING, size, rng), strict=True):
            shares[owner].append(example)
    for share in shares:
        if not share:
            share.append(max(shares, key=len).pop())
    return shares


@cache
def held_out_by_digit(held_out: str) -> list[list[Example]]:
    """Return examples of images that no node trains on. No seed of a run changes them."""
    rng = np.random.default_rng(12345)
    return [noisy_digits(digit, HELD_OUT[held_out], EACH, rng) for digit in range(CLASSES)]


def load_data(
    partition_id: int, num_partitions: int, batch_size: int, seed: int, held_out: str
) -> tuple[DataLoader, DataLoader]:
    """Return a node's training examples, and held-out ones in the same mix of digits."""
    share = partition(num_partitions, seed)[partition_id]
    counts = np.bincount([int(example["label"]) for example in share], minlength=CLASSES)
    own_test = []
    for examples, count in zip(held_out_by_digit(held_out), counts, strict=True):
        own_test += examples[: round(EACH * count / counts.max())]
    return DataLoader(share, batch_size, shuffle=True), DataLoader(own_test, 256)


def load_centralized_dataset(held_out: str) -> DataLoader:
    """Return equally many held-out examples of each digit."""
    return DataLoader(list(chain(*held_out_by_digit(held_out))), 256)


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
