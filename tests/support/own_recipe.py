"""A user's own transforms and losses, which workers can import."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

crop = v2.RandomResizedCrop(8, scale=(0.3, 1))


def draws_from_all(image):
    noise = random.randrange(50) + np.random.randint(50) + int(torch.randint(50, ()))
    return np.full((8, 8), noise, np.uint8)


def corner(image):
    return image.crop((0, 0, 8, 8))


class Focal(nn.Module):
    def __init__(self, gamma=2.0):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, labels):
        losses = F.cross_entropy(logits, labels, reduction="none")
        return ((1 - (-losses).exp()) ** self.gamma * losses).mean()
