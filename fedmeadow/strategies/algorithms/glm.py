"""The method `glm`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays, Shapes, without
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import RunError
from fedmeadow.common.modalities.inputs import Term
from fedmeadow.common.models.classifier import OFFSET, POWER, Classifier, to_arrays
from fedmeadow.common.tasks.likelihood import Likelihood
from fedmeadow.strategies.components.heads import design, fitter
from fedmeadow.strategies.components.heads.class_floor import (
    FloorOptions,
    SumsByClass,
    cell_sizes,
    check_class_sizes,
    fewest_shown,
    groups_of,
)
from fedmeadow.strategies.components.heads.class_statistics import rounded
from fedmeadow.strategies.components.heads.head_tools import linear_head, with_head
from fedmeadow.strategies.components.heads.newton import Fit
from fedmeadow.strategies.components.heads.robust_statistics import robust_rule
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import Adviser
from fedmeadow.strategies.contract.views import CLASS_SIZES, Clients, Local

_SPREAD = "the features' spread"
_ROWS_AT_ONCE = 32_768


class GLM(SumsByClass, Adviser):
    """Linear, logistic or multinomial regression, by Newton's method on the clients' sums.

    The task supplies the loss and its derivatives. The result is that of the pooled examples.

    Attributes:
        fit: Once it has finished, the weights and the last Hessian.
        terms: What the fit's columns after the intercept stand for.
    """

    name = "glm"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="its gradients and Hessians have no noise",
        sends_by_class=True,
        fits_head=True,
        finish_only=True,
    )
    fit: Fit | None = None
    terms: tuple[Term, ...] = ()

    class Options(FloorOptions):
        penalty: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
        """This times half the squared weights is added to the summed loss, as scikit-learn's 1/C
        is. `"auto"` takes the penalties under which the data is likeliest. For the model `linear`
        the default is 0."""

    options: Options

    def meet(self, federation: FederationInfo) -> None:
        super().meet(federation)
        task = federation.task
        balances = task.likelihood(np.ones(len(task.cells))).balances
        self.declares = replace(self.declares, balances=balances)

    def objects_to(self, other: Part) -> str | None:
        return "one client's gradient could decide the fit" if robust_rule([other]) else None

    def advise(self, model: Arrays) -> list[str]:
        experiment = self.federation.experiment
        has_fixed_features = experiment.model.tune == "head" or "linear" in experiment.model.names
        if experiment.rounds and has_fixed_features:
            return ["it replaces the head, which is all that the rounds train. Set rounds = 0."]
        return []

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        width = linear_head(self.name, model)["weight"].shape[1]
        shapes = {"counts": (len(self.federation.task.cells),)}
        shapes_of_spread = {**shapes, "spread": (design.SPREAD_ROWS, width), "patients": (1,)}
        total = clients.total_by_class(_SPREAD, model, shapes_of_spread, {}, self.floor())
        likelihood = self.federation.task.likelihood(total["counts"])
        if not len(likelihood.contrasts):
            if self.federation.experiment.rounds:
                return model
            raise RunError(
                f"'{self.name}' got the sums of fewer than two classes, or of no measurement, and "
                f"with rounds = 0 nothing else trains the head. Each needs {FLOOR} groups, such as "
                "patients, or more. Add data, or set rounds."
            )
        terms = _terms_of(self.federation.build(self.federation.spec), width)
        fewest = max(FLOOR, self.floor().min_count) if self.floor().of_sites else 1
        is_fitted, is_rare = design.choose_features(total["spread"], terms, fewest)
        rare_names = fitter.names_of(terms, is_rare)
        if rare_names:
            clients.note(
                f"fewer than {fewest} patients differ from the rest in {rare_names}, so these get "
                "no weight."
            )
        examples = round(total["counts"].sum() / self.federation.task.answers_each)
        patients = round(total["patients"][0])
        # Only sites have patients to hide.
        hiding = np.array(patients if self.floor().of_sites else 0)
        floor = replace(self.floor(), repeated=True)

        def ask(question: str, expected: Shapes, given: Arrays) -> Arrays:
            given = given | {"pooled": total["counts"], "hiding": hiding}
            return clients.total_by_class(question, model, shapes | expected, given, floor)

        steps = fitter.Fitter(likelihood, ask, clients, terms, is_fitted, examples, patients)
        self.fit = steps.fit(None if self.options.penalty == "auto" else self.options.penalty)
        self.terms = tuple(terms[place] for place in steps.places)
        if not self.fit.has_converged:
            clients.caveat("the fit has not converged. A larger glm.penalty would help it.")
        weights = self.fit.weights.new_zeros(len(self.fit.weights), 1 + width)
        weights[:, [0, *(1 + steps.places)]] = self.fit.weights
        return _released(model, likelihood, weights, steps.scale_for(self.fit))

    def answer(self, question: str, local: Local) -> Arrays:
        sizes, is_reported = cell_sizes(local)
        if question == CLASS_SIZES:
            return sizes
        if question == _SPREAD:
            batches = _batches(local, is_reported)
            spreads = [design.spread(batch.features, batch.groups) for batch in batches]
            patients = _count_patients(local, is_reported)
            sums = {"spread": torch.stack(spreads).sum(0), "patients": torch.tensor([patients])}
        else:
            likelihood = local.model.task.likelihood(local.received["pooled"])
            sums = _sums(question, likelihood, _designs(local, is_reported), local.received)
        exact = to_arrays({name: tensor.double() for name, tensor in sums.items()})
        return {"counts": sizes["counts"]} | rounded(exact)

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        check_class_sizes({"groups": answer["counts"]} | answer, announced)
        if "loss" in answer and (answer["loss"] < 0).any():
            raise ValueError("it reports a negative loss")


class _Batch(NamedTuple):
    """Some of a client's reported examples. No group is divided between two batches."""

    rows: Tensor  # a mask over all its examples
    features: Tensor
    targets: Tensor
    groups: Tensor


def _sums(
    question: str, likelihood: Likelihood, designs: Iterator[_Batch], given: Arrays
) -> dict[str, Tensor]:
    """Return a client's answer to one of the fitter's questions."""
    weights = torch.tensor(given["weights"])
    if question == fitter.MEANS:
        return {"sums": torch.stack([batch.features.sum(0) for batch in designs]).sum(0)}
    if question == fitter.REPEATS:
        squares = [_squared_gradients(likelihood, batch, given) for batch in designs]
        return {"squares": torch.stack(squares).sum(0)}
    pairs = ((batch.features, batch.targets) for batch in designs)
    if question == fitter.LEFT_OUT:
        pull = float(given["pull"])
        losses = [likelihood.left_out_losses(*pair, weights, pull, fitter.SCALES) for pair in pairs]
        return {"loss": torch.stack(losses).sum(0)}
    form = fitter.FORMS[int(given["form"])]
    loss, gradient, curvature = likelihood.derivatives(pairs, weights, form)
    if curvature.ndim == 2:
        curvature = curvature[*torch.triu_indices(*curvature.shape)]
    return {"loss": loss[None], "gradient": gradient, "curvature": curvature}


def _squared_gradients(likelihood: Likelihood, batch: _Batch, given: Arrays) -> Tensor:
    """Sum the squares of the groups' gradients, and of the examples', around their mean."""
    slopes = likelihood.slopes(batch.features, batch.targets, torch.tensor(given["weights"]))
    centred = batch.features - torch.tensor(given["means"])
    distinct, places = batch.groups.unique(return_inverse=True)
    squares = centred.new_zeros(2)
    for slope, mean in zip(slopes.T, torch.tensor(given["mean gradient"]), strict=True):
        by_example = slope[:, None] * centred - mean
        by_group = centred.new_zeros(len(distinct), len(mean)).index_add_(0, places, by_example)
        squares += torch.stack([by_group.square().sum(), by_example.square().sum()])
    return squares


def _count_patients(local: Local, is_reported: Tensor) -> int:
    return len(groups_of(local.examples)[is_reported].unique())


def _batches(local: Local, is_reported: Tensor) -> Iterator[_Batch]:
    """Yield the reported examples with all of the model's features."""
    examples = local.examples
    distinct, groups = groups_of(examples).unique(return_inverse=True)
    count = min(math.ceil(len(examples) / _ROWS_AT_ONCE), len(distinct))
    for number in range(count):
        rows = groups % count == number
        features = local.model.features_of(examples[rows.to(examples.device)]).cpu()
        kept = rows & is_reported
        yield _Batch(kept, features[is_reported[rows]], examples.labels.cpu()[kept], groups[kept])


def _designs(local: Local, is_reported: Tensor) -> Iterator[_Batch]:
    """Yield them with a column of ones, and the features that are fitted as they may be shown."""
    places = torch.tensor(local.received["places"])
    fewest = fewest_shown(local)
    # An answer that the server may read must hide a patient among the site's own.
    hiding = _count_patients(local, is_reported) if fewest > 1 else int(local.received["hiding"])
    is_exact = bool(local.received["is exact"])
    for batch in _batches(local, is_reported):
        terms = _terms_of(local.model, batch.features.shape[1])
        fitted = [terms[place] for place in places.tolist()]
        shown = design.without_rare_values(batch.features[:, places], fitted, batch.groups, fewest)
        # An exact fit has the columns themselves, and only what a model adds to them gets noise.
        swings = torch.tensor([0.0 if is_exact and term.name else term.swing for term in terms])
        if hiding and swings.any():
            inputs = local.examples.take(batch.rows.nonzero().flatten())[0].cpu()
            rows = torch.column_stack([inputs, batch.targets])
            shown = shown + design.noise(rows, batch.groups, swings, hiding)[:, places]
        yield batch._replace(features=F.pad(shown.double(), (1, 0), value=1.0))


def _terms_of(model: Classifier, width: int) -> list[Term]:
    """Return what each feature stands for, as far as the model's modality can say."""
    terms = model.inputs.terms(model.spec.architecture)
    return terms or [Term("")] * width


def _released(model: Arrays, likelihood: Likelihood, weights: Tensor, scale: float) -> Arrays:
    """Return the model with these weights as its head, and its logits times `scale`."""
    by_output = scale * likelihood.contrasts.T @ weights
    weight = by_output[:, 1:]
    baseline = likelihood.baseline.nan_to_num(neginf=0.0)
    # The decision of a balanced head adds the baseline once.
    bias = by_output[:, 0] + (scale - 1 if likelihood.balances else scale) * baseline
    head = to_arrays({"weight": weight.float(), "bias": bias.float()})
    model = with_head(without((POWER, OFFSET), model), head)
    is_possible = likelihood.baseline.isfinite()
    return model if is_possible.all() else model | to_arrays({OFFSET: is_possible.float().log()})
