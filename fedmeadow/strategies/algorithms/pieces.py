"""The step `pieces`, which places the knots of a model such as `tablenet` before round 1."""

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.fitted import PiecewiseLinear
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.strategies.components.fitting_step import FittingStep
from fedmeadow.strategies.components.heads.class_floor import (
    as_one_class,
    check_class_sizes,
    class_sizes,
    fewest_shown,
    groups_of,
    reported_classes,
)
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.views import CLASS_SIZES, Clients, Local

# In deviations from the mean. The bins are narrow near it, where a skewed column's values crowd.
_EDGES = 0.05 * np.sinh(np.linspace(-6, 6, 258))
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2
_TAIL = 2 * FLOOR  # patients beyond each of the outer knots


class Pieces(FittingStep):
    """Knots at the quantiles of each number, from the sum of the clients' histograms.

    A site sorts its patients by the number, and counts each five at their mean. So no bin holds
    fewer than five, and none shows one patient's value.
    """

    name = "pieces"
    architecture = "tablenet"
    declares = Declaration(
        tasks=ANY_TASK, why_not_private="its histograms have no noise", sends_by_class=True
    )

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        network = self.federation.build(self.federation.spec).adopt(model)
        knots = _encoding(network).knots
        if not len(knots):
            return model
        floor = self.floor()
        shapes = {"counts": (1,), "bin counts": (len(knots), len(_CENTRES))}
        given = {"together": np.array(FLOOR if floor.of_sites else 1)}
        total = clients.total_by_class("histograms", model, shapes, given, floor)
        for row, histogram in zip(knots.detach(), total["bin counts"], strict=True):
            if histogram.sum() > 2 * _TAIL:  # otherwise the even knots stay
                row.copy_(torch.from_numpy(place_knots(histogram, len(row) - 1)))
        return network.arrays()

    def answer(self, question: str, local: Local) -> Arrays:
        local = as_one_class(local)
        one_class = local.examples
        if question == CLASS_SIZES:
            return class_sizes(local, one_class)
        reported = len(one_class) if reported_classes(local, one_class) else 0
        model = local.model
        chunks = one_class.inputs.split(model.inputs.chunk)
        numbers = torch.cat(
            [_encoding(model).numbers(model.preprocessing(rows)) for rows in chunks]
        )
        first_rows = np.unique(groups_of(one_class)[:reported].numpy(), return_index=True)[1]
        together = max(int(local.received["together"]), fewest_shown(local))
        counted = histograms(numbers.cpu()[first_rows], together)
        return {"counts": np.array([float(reported)]), "bin counts": counted}

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        check_class_sizes({"groups": answer["counts"]} | answer, announced.sum(1, keepdims=True))
        if question != CLASS_SIZES and (answer["bin counts"].sum(1) > answer["counts"]).any():
            raise ValueError("its histograms have more patients than it has examples")


def histograms(numbers: Tensor, together: int) -> Array:
    """Return each column's histogram, in which `together` neighbours count at their mean."""
    counted = np.zeros((numbers.shape[1], len(_CENTRES)))
    starts = np.arange(len(numbers) // together) * together
    if not len(starts):
        return counted
    sizes = np.diff(starts, append=len(numbers))  # those who are left over join the last
    means = np.add.reduceat(np.sort(numbers.double().numpy(), axis=0), starts) / sizes[:, None]
    for row, column in zip(counted, means.T, strict=True):
        row += np.histogram(column, _EDGES, weights=sizes)[0]
    return counted


def place_knots(histogram: Array, pieces: int) -> Array:
    """Return the ends of pieces with about as many patients each. Some may have no length."""
    below = histogram.cumsum().clip(_TAIL, histogram.sum() - _TAIL)
    mass = np.diff(below, prepend=_TAIL)
    # A value that most patients share, such as zero, must not take most of the knots.
    for _ in range(5):
        mass = np.minimum(mass, mass.sum() / pieces)
    shares = np.linspace(1e-9, 1 - 1e-9, pieces + 1)
    return np.asarray(_CENTRES[np.searchsorted(mass.cumsum() / mass.sum(), shares)])


def _encoding(model: Classifier) -> PiecewiseLinear:
    for module in model.backbone.modules():
        if isinstance(module, PiecewiseLinear):
            return module
    raise InputError(f"The model '{model.spec.architecture}' has no knots to place.")
