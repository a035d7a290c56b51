"""Audits whole runs with planted examples (Steinke, Nasr and Jagielski, 2023).

    python benchmarks/privacy_audit.py [--epsilon E] [--seed N]

Each planted image is black but for one pixel of its own, and a coin decides whether it is in the
data or a blank stands in its place. The attacker reads the released model's weight for each pixel
and guesses. Too many right guesses prove that the true epsilon is above some bound.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom
from torch import nn

from fedmeadow import api
from fedmeadow.common.data.images.dark_images import ALLOW_VARIABLE
from fedmeadow.common.privacy import noise, split_key

SIDE = 20
DELTA = 1e-5
CONFIDENCE = 0.95
GUESSED = 0.25
_TRAINING = {"method": "fedavg", "privacy.clip": 0.01, "train.lr": 0.1, "train.momentum": 0.0}
_HEAD = {"method": "lda", "rounds": 0, "partition.clients": 4}
_CLIENTS = _TRAINING | {"privacy.unit": "client", "rounds": 1}
MODES: dict[str, dict[str, Any]] = {
    "DP-SGD": _TRAINING | {"rounds": 4, "partition.clients": 2, "train.batch-size": 32},
    "head": _HEAD,
    "head, secure": _HEAD | {"privacy.secure": True},
    "clients": _CLIENTS,
    "clients, secure": _CLIENTS | {"privacy.secure": True},
}


def linear(num_classes: int, in_channels: int) -> nn.Module:
    """Return a linear model that starts from zero, with a weight for each pixel."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(in_channels * SIDE**2, num_classes))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def least_epsilon(planted: int, guesses: int, right: int) -> float:
    """Return the largest epsilon that so many right guesses refute, by corollary 5.4."""

    def doubt(epsilon: float) -> float:
        tails = binom.sf(right - 1 - np.arange(right + 1), guesses, expit(epsilon))
        slope = ((tails[1:] - tails[0]) / np.arange(1, right + 1)).max(initial=0)
        return float(tails[0] + 2 * planted * DELTA * slope) - (1 - CONFIDENCE)

    return 0.0 if doubt(0) >= 0 else float(brentq(doubt, 0, 30))


@contextmanager
def seeded_noise(seed: int, strength: float) -> Iterator[None]:
    """Seed and scale the noise of inline clients. The product has no such switch."""
    whole = noise.standard_normal
    with (
        patch.object(noise, "urandom", np.random.default_rng(seed).bytes),
        patch.object(noise, "standard_normal", lambda count: strength * whole(count)),
        patch.object(split_key, "_key_for", lambda _sources: seed + 1),
    ):
        yield


def audit(mode: str, epsilon: float, strength: float, seed: int = 0) -> float:
    """Return a lower bound on epsilon, with `strength` times the noise that the product adds."""
    planted = SIDE**2
    inside = np.random.default_rng([seed, 1]).random(planted) < 0.5
    images = (255 * np.diag(inside)).astype(np.uint8).reshape(planted, SIDE, SIDE)
    tests = np.full((2, SIDE, SIDE), 255, np.uint8)
    settings = {
        "data.classes": ["0", "1"],
        "data.image-size": SIDE,
        "data.strict": False,
        "partition.scheme": "iid",
        "partition.clients": planted,
        "model.name": "privacy_audit:linear",
        "model.mean": [0.0],
        "model.std": [1.0],
        "train.precision": "fp32",
        "evaluate.every": 0,
        "privacy.epsilon": epsilon,
        "privacy.delta": DELTA,
    }
    dark = patch.dict(os.environ, {ALLOW_VARIABLE: "1"})
    with TemporaryDirectory() as scratch, seeded_noise(seed, strength), dark:
        source = Path(scratch) / "planted.npz"
        out = Path(scratch) / "run"
        labels = np.arange(planted) % 2
        np.savez(source, x_train=images, y_train=labels, x_test=tests, y_test=[0, 1])
        settings |= MODES[mode] | {"data.source": str(source)}
        api.run(None, settings, out=out, engine="inline")
        weight = load_file(out / "model.safetensors")["head.weight"]
    pixels = np.arange(planted)
    order = np.argsort(weight[labels, pixels] - weight[1 - labels, pixels])
    each = round(GUESSED * planted / 2)
    right = int((~inside[order[:each]]).sum() + inside[order[-each:]].sum())
    return least_epsilon(planted, 2 * each, right)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=2.0)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print("| Mode | As stated | No noise |\n|---|---|---|")
    for name in MODES:
        bounds = (audit(name, given.epsilon, strength, given.seed) for strength in (1, 0))
        print(f"| {name} | {' | '.join(f'{bound:.2f}' for bound in bounds)} |", flush=True)
