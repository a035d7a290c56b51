"""What the instruments measure with: how unlike the clients are, and samples of their data."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays, dot
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.seeds import derive_rng
from fedmeadow.strategies.contract.views import Local

_REDEALS = 5
_LEAST_ROOM = 0.02  # above chance; with less, noise would read as skew


def label_distance(counts: Array) -> float:
    """Return the total variation between a client's labels and everyone's, as a weighted mean."""
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    return float(np.abs(counts - expected).sum() / (2 * counts.sum()))


def describe_labels(census: Mapping[str, Array]) -> dict[str, Any]:
    """Return how skewed the clients' labels and sizes are.

    Small clients differ by chance alone, so the skew is what a random deal would not give.
    """
    counts = np.stack([census[name] for name in sorted(census)]).astype(np.int64)
    sizes = counts.sum(1)
    pooled = counts.sum(0)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.repeat(np.arange(len(pooled)), pooled)
    rng = derive_rng(0, "redeal")
    by_chance = []
    for _ in range(_REDEALS):
        cells = np.bincount(owners * len(pooled) + rng.permutation(labels), minlength=counts.size)
        by_chance.append(label_distance(cells.reshape(counts.shape)))
    distance = label_distance(counts)
    chance = float(np.mean(by_chance))
    return {
        "label_distance": distance,
        "label_skew": max(distance - chance, 0.0) / max(1 - chance, _LEAST_ROOM),
        "tail": float(pooled.max() / pooled[pooled > 0].min()),
        "size_imbalance": float(sizes.max() / sizes[sizes > 0].min()),
    }


def cell_sums(statistics: Arrays) -> Arrays:
    """Return what one client adds to its class statistics for `domain_shift`."""
    held = statistics["counts"] > 0
    squares = np.square(statistics["sums"][held]).sum(1) / statistics["counts"][held]
    return {"cells": np.array([held.sum(), squares.sum()])}


def domain_shift(totals: Arrays) -> float:
    """Return the share of the features' variance within classes that the client explains.

    This is omega squared of a nested analysis of variance. Label skew alone leaves it at 0.
    """
    classes, by_class = cell_sums(totals)["cells"]
    cells, by_cell = totals["cells"]
    between = by_cell - by_class
    within = totals["squares"].sum() - by_cell
    freedom = totals["counts"].sum() - cells
    if freedom < 1 or between + within <= 1e-9:
        return 0.0
    noise = within / freedom
    return float(max(between - (cells - classes) * noise, 0) / (between + within + noise))


def gradient_diversity(tensors: Iterable[Iterable[Array]]) -> float | None:
    """Return sum |u_k|^2 / |sum u_k|^2 from each tensor's updates, or None if they cancel."""
    apart = together = 0.0
    for updates in tensors:
        total = np.zeros(1)
        for update in updates:
            apart += dot(update, update)
            total = total + update
        together += dot(total, total)
    return apart / together if together else None


def mean_cka(outputs: Sequence[Tensor]) -> float | None:
    """Return the mean linear CKA over all pairs of one layer's outputs, or None if constant."""
    flattened = (output.flatten(1).float() for output in outputs)
    centred = (flat - flat.mean(0) for flat in flattened)
    grams = [(rows @ rows.T).cpu().double() for rows in centred]
    if not all(torch.linalg.norm(gram) > 1e-20 for gram in grams):
        return None
    units = [gram / torch.linalg.norm(gram) for gram in grams]
    return float(np.mean([float((a * b).sum()) for a, b in combinations(units, 2)]))


def describe_norms(weight: Array, counts: Array) -> dict[str, Any]:
    """Return a head's row lengths, and how closely they follow the class counts."""
    from scipy.stats import rankdata  # slow to load, and only a diagnosis needs it

    norms = np.linalg.norm(weight.astype(np.float64), axis=1)
    ranks = rankdata([norms, counts], axis=1)
    varied = ranks.std(1).all()
    return {
        "norms": norms.tolist(),
        "counts": counts.tolist(),
        "ratio": float(norms.max() / norms.min()) if norms.min() > 0 else None,
        "correlation": float(np.corrcoef(ranks)[0, 1]) if varied else None,
    }


def some_rows(local: Local, count: int) -> Tensor:
    """Return the places of up to `count` training examples, the same in every query."""
    generator = torch.Generator().manual_seed(local.plan.seed)
    return torch.randperm(len(local.examples), generator=generator)[:count]


def some_examples(local: Local, count: int) -> tuple[Tensor, Tensor]:
    """Return the unaugmented inputs and the labels of `some_rows`."""
    return local.examples.take(some_rows(local, count))


def twin(model: Classifier, arrays: Arrays) -> Classifier:
    """Return a copy of the model with these weights, in evaluation mode."""
    return deepcopy(model).adopt(arrays).eval()
