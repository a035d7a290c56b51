"""For FedFD: nodes with three different models, and unlabelled images on the server."""

from functools import partial

import numpy as np
import torch
from flwr.app import Context
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from task import CLASSES, Net
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

PATCHES = 2000  # of each photograph


def dense_net() -> nn.Module:
    """Return a network without convolutions."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES))


MODELS = [Net, partial(Net, width=0.5), dense_net]


def model_for(context: Context) -> nn.Module:
    """Return this node's model. Under the methods for one model, that is `Net` at every node."""
    if context.run_config["method"] not in ("fedfd", "heterofl"):
        return Net()
    return MODELS[context.node_config["partition-id"] % len(MODELS)]()


def load_proxy() -> DataLoader:
    """Return grey patches of scikit-learn's two photographs, with the digits' size and contrast."""
    grey = [photograph.mean(2) for photograph in load_sample_images().images]
    cut = partial(extract_patches_2d, patch_size=(32, 32), max_patches=PATCHES, random_state=0)
    patches = torch.tensor(np.concatenate(list(map(cut, grey))), dtype=torch.float32)
    small = F.avg_pool2d(patches[:, None], 4)
    return DataLoader(F.layer_norm(small, (8, 8)), batch_size=32, shuffle=True)
