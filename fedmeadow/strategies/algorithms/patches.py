"""The step `patches`, which fits the filters of a model such as `patchnet` before round 1."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import InputError, UnfitError
from fedmeadow.common.modalities.fitted import Dictionary, FittedBackbone
from fedmeadow.common.models.classifier import Classifier, to_arrays
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.seeds import derive_rng
from fedmeadow.strategies.components.fitting_step import FittingStep
from fedmeadow.strategies.components.heads.class_floor import (
    as_one_class,
    check_class_sizes,
    class_sizes,
    fewest_shown,
    groups_of,
    reported_classes,
)
from fedmeadow.strategies.components.heads.class_statistics import rounded
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.views import CLASS_SIZES, Clients, Local

_MOMENTS = "moments"
_CHOOSERS = "choosers"
_CLUSTERS = "clusters"
_STEPS = 5  # of k-means
_PATCHES = 50_000  # from all clients in one step, as far as `_MOST_EACH` allows
_MOST_EACH = 32  # patches of one example
_PRIME = 2**31 - 1


class Patches(FittingStep):
    """Whitening and spherical k-means for each layer, from sums over patches of all examples.

    An example's own content chooses its patches, so the result does not depend on who holds it.
    The examples count as one class, and so have the floor that `lda` has.
    """

    name = "patches"
    architecture = "patchnet"
    declares = Declaration(
        tasks=ANY_TASK, why_not_private="its sums of patches have no noise", sends_by_class=True
    )

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        network = self.federation.build(self.federation.spec).adopt(model)
        examples = float(clients.class_counts().sum()) / self.federation.task.answers_each
        each = min(math.ceil(_PATCHES / max(examples, 1)), _MOST_EACH)
        for layer, dictionary in enumerate(_backbone(network).dictionaries):
            rng = derive_rng(self.seed, "patches", layer)
            ask = partial(self._ask, clients, network, layer, each, rng)
            _whiten(dictionary, *ask(_MOMENTS, _moment_shapes(dictionary), "sums", "squares"))
            filters = dictionary.filters.weight.detach().flatten(1).double()
            filters = F.normalize(torch.from_numpy(rng.normal(size=filters.shape)), dim=1)
            for _ in range(_STEPS):
                _set(dictionary.filters.weight, filters)
                shapes = _cluster_shapes(dictionary)
                pulls, squares = ask(_CLUSTERS, shapes, "pulls", "squares")
                # A filter that no patch chose stays as it was.
                filters = F.normalize(pulls + 1e-9 * filters, dim=1)
            variances = (filters @ squares * filters).sum(1, keepdim=True)
            _set(dictionary.filters.weight, filters / variances.clamp(min=1e-12).sqrt())
        return network.arrays()

    def _ask(
        self,
        clients: Clients,
        network: Classifier,
        layer: int,
        each: int,
        rng: np.random.Generator,
        question: str,
        shapes: Shapes,
        *wanted: str,
    ) -> list[Tensor]:
        """Return the `wanted` arrays of the total, as means over a new draw of patches."""
        given = {"layer": np.array(layer), "draws": rng.integers(1, _PRIME, each)}

        def total_of(asked: str, expected: Shapes) -> Arrays:
            expected = {"counts": (1,), **expected}
            return clients.total_by_class(asked, network.arrays(), expected, given, self.floor())

        if question == _CLUSTERS and self.floor().of_sites:
            # Inside a secure sum, no site knows how many patients stand behind a filter's total.
            choosers = total_of(_CHOOSERS, {"choosers": shapes["pulls"][:1]})["choosers"]
            given["is rare"] = (choosers < FLOOR).astype(np.uint8)
        total = total_of(question, shapes)
        if not total["counts"][0]:
            raise UnfitError("The sites have too few examples to fit the model's filters.")
        return [torch.from_numpy(total[name] / (total["counts"][0] * each)) for name in wanted]

    def answer(self, question: str, local: Local) -> Arrays:
        local = as_one_class(local)
        one_class = local.examples
        if question == CLASS_SIZES:
            return class_sizes(local, one_class)
        reported = one_class if reported_classes(local, one_class) else one_class[:0]
        dictionary = _backbone(local.model).dictionaries[int(local.received["layer"])]
        patches = _patches(local, reported)
        if question == _MOMENTS:
            sums = _moments(patches, _moment_shapes(dictionary))
        else:
            sums = _clusters(patches, dictionary, reported)
            # A sum over few patients would show a part of their images.
            is_rare = sums["choosers"] < fewest_shown(local)
            is_rare |= torch.tensor(local.received.get("is rare", 0)) > 0
            sums["choosers"][is_rare] = 0
            sums["pulls"][is_rare] = 0
            names = ("choosers",) if question == _CHOOSERS else ("pulls", "squares")
            sums = {name: sums[name] for name in names}
        return rounded(to_arrays(sums) | {"counts": np.array([float(len(reported))])})

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        examples = announced.sum(1, keepdims=True)
        check_class_sizes({"groups": answer["counts"]} | answer, examples)
        if "squares" in answer and (answer["squares"].diagonal() < 0).any():
            raise ValueError("its patches have a negative variance")


def _backbone(model: Classifier) -> FittedBackbone:
    if not isinstance(model.backbone, FittedBackbone):
        raise InputError(f"The model '{model.spec.architecture}' has no filters to fit from sums.")
    return model.backbone


def _moment_shapes(dictionary: Dictionary) -> Shapes:
    size = dictionary.whitening.weight[0].numel()
    return {"sums": (size,), "squares": (size, size)}


def _cluster_shapes(dictionary: Dictionary) -> Shapes:
    filters, size = dictionary.filters.weight.shape[:2]
    return {"pulls": (filters, size), "squares": (size, size)}


def _whiten(dictionary: Dictionary, mean: Tensor, squares: Tensor) -> None:
    """Set the whitening from the patches' moments, so that their mean squared length becomes 1."""
    variances, axes = torch.linalg.eigh(squares - mean.outer(mean))
    variances = variances.clamp(min=1e-12)
    damped = variances + dictionary.damping * variances.mean()
    kept = slice(-dictionary.whitening.out_channels, None)
    length = (variances / damped)[kept].sum().sqrt()
    # The sign of an axis is arbitrary, and rounding must not choose it.
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    weight = (axes * signs / damped.sqrt() / length).T[kept]
    _set(dictionary.whitening.weight, weight)
    _set(dictionary.whitening.get_parameter("bias"), -weight @ mean)


@torch.no_grad()
def _set(parameter: Tensor, values: Tensor) -> None:
    parameter.copy_(values.reshape(parameter.shape))


@torch.no_grad()
def _patches(local: Local, examples: Examples) -> Iterator[Tensor]:
    """Yield the patches of a batch of examples at a time, each example's together."""
    if not len(examples):
        return
    model = local.model
    draws = torch.tensor(local.received["draws"][:_MOST_EACH], device=examples.device)
    for batch in examples.inputs.split(model.inputs.chunk):
        contents = batch.flatten(1).sum(1, dtype=torch.int64) % _PRIME + 1
        keys = contents[:, None] * draws % _PRIME
        layer = int(local.received["layer"])
        yield _backbone(model).patches(layer, model.preprocessing(batch), keys)


def _moments(batches: Iterator[Tensor], shapes: Shapes) -> dict[str, Tensor]:
    sums = torch.zeros(shapes["sums"], dtype=torch.float64)
    squares = torch.zeros(shapes["squares"], dtype=torch.float64)
    for batch in batches:
        patches = batch.flatten(1).cpu().double()
        sums += patches.sum(0)
        squares.addmm_(patches.T, patches)
    return {"sums": sums, "squares": squares}


@torch.no_grad()
def _clusters(
    batches: Iterator[Tensor], dictionary: Dictionary, examples: Examples
) -> dict[str, Tensor]:
    """Sum each patch, times its response, for the filter to which it responds most.

    A filter's choosers are the groups that have such a patch.
    """
    filters = dictionary.filters.weight.flatten(1).cpu().double()
    pulls = torch.zeros_like(filters)
    squares = filters.new_zeros(filters.shape[1], filters.shape[1])
    choices = []
    for batch in batches:
        patches = dictionary.whitened(batch).flatten(1).cpu().double()
        responses = patches @ filters.T
        chosen = responses.abs().argmax(1)
        pulls.index_add_(0, chosen, patches * responses.gather(1, chosen[:, None]))
        squares.addmm_(patches.T, patches)
        choices.append(chosen)
    choosers = filters.new_zeros(len(filters))
    if choices:
        by_example = torch.cat(choices).view(len(examples), -1)
        pairs = (groups_of(examples)[:, None] * len(filters) + by_example).unique()
        choosers += torch.bincount(pairs % len(filters), minlength=len(filters))
    return {"pulls": pulls, "squares": squares, "choosers": choosers}
