"""The method `glm`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays, without
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import RunError
from fedmeadow.common.modalities.inputs import Term
from fedmeadow.common.models.classifier import OFFSET, POWER, Classifier, to_arrays
from fedmeadow.common.tasks.likelihood import Derivatives, Form, Likelihood
from fedmeadow.common.text import some
from fedmeadow.strategies.components.heads import design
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
from fedmeadow.strategies.components.heads.newton import (
    INTERCEPT,
    Fit,
    Newton,
    SeparationError,
    dependent_columns,
)
from fedmeadow.strategies.components.heads.robust_statistics import robust_rule
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import Adviser
from fedmeadow.strategies.contract.views import CLASS_SIZES, Clients, Local

_SPREAD = "the features' spread"
_DERIVATIVES = "derivatives"
_FORMS: tuple[Form, ...] = ("full", "shared", "diagonal")
_LONGEST_SIDE = 1500  # of a matrix that travels, which is then 9 MB
_LONGEST_QUICK_SIDE = 600  # beyond it, many small steps cost less than a few exact ones
_USUAL_PENALTY = 1.0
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
        shapes_of_spread = {**shapes, "spread": (design.SPREAD_ROWS, width)}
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
        if _names(terms, is_rare):
            clients.note(
                f"fewer than {fewest} patients differ from the rest in {_names(terms, is_rare)}, "
                "so these get no weight."
            )
        fitter = _Fitter(self, clients, model, total["counts"], terms, is_fitted)
        self.fit = fitter.fit(None if self.options.penalty == "auto" else self.options.penalty)
        self.terms = tuple(terms[place] for place in fitter.places)
        if not self.fit.has_converged:
            clients.caveat("the fit has not converged. A larger glm.penalty would help it.")
        return _released(model, likelihood, self.fit.weights, fitter.places, width)

    def answer(self, question: str, local: Local) -> Arrays:
        sizes, is_reported = cell_sizes(local)
        if question == CLASS_SIZES:
            return sizes
        counts = {"counts": sizes["counts"]}
        if question == _SPREAD:
            batches = _batches(local, is_reported)
            spreads = [design.spread(features, groups) for features, _, groups in batches]
            return counts | to_arrays({"spread": torch.stack(spreads).sum(0).double()})
        given = local.received
        likelihood = local.model.task.likelihood(given["pooled"])
        loss, gradient, curvature = likelihood.derivatives(
            _designs(local, is_reported), torch.tensor(given["weights"]), _FORMS[int(given["form"])]
        )
        if curvature.ndim == 2:
            curvature = curvature[*torch.triu_indices(*curvature.shape)]
        sums = {"loss": loss[None], "gradient": gradient, "curvature": curvature}
        return counts | rounded(to_arrays(sums))

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        check_class_sizes({"groups": answer["counts"]} | answer, announced)
        if question == _DERIVATIVES and answer["loss"][0] < 0:
            raise ValueError("it reports a negative loss")


class _Fitter:
    """The steps of one finish. `places` are those of the features that it fits."""

    def __init__(
        self,
        part: GLM,
        clients: Clients,
        model: Arrays,
        counts: Array,
        terms: list[Term],
        is_fitted: Array,
    ) -> None:
        self._task = part.federation.task
        self._likelihood = self._task.likelihood(counts)
        self._floor = replace(part.floor(), repeated=True)
        self._clients = clients
        self._model = model
        self._counts = counts
        self._terms = terms
        self.places = np.flatnonzero(is_fitted)

    def fit(self, penalty: float | None) -> Fit:
        """Return the fit. Where there is none without a penalty, say why and take one."""
        if penalty != 0:
            return self._minimise(penalty)
        if self._form(penalty) != "full":
            self._clients.caveat(
                f"an unpenalised fit takes at most {_LONGEST_SIDE:,} weights, so this one has "
                'glm.penalty = "auto".'
            )
            return self._minimise(None)
        self._drop_collinear()
        try:
            return self._minimise(penalty)
        except SeparationError as error:
            places = self.places[[column - 1 for column in error.columns if column]]
            self._clients.caveat(
                f"{_names(self._terms, places) or 'the features'} tell some examples' labels for "
                "certain, which is called separation. No unpenalised fit exists, so this one has "
                f"glm.penalty = {_USUAL_PENALTY:g}."
            )
            return self._minimise(_USUAL_PENALTY)

    def _drop_collinear(self) -> None:
        zeros = torch.zeros(len(self._likelihood.contrasts), 1 + len(self.places)).double()
        dependent = np.array(dependent_columns(self._ask("shared", zeros).curvature), int) - 1
        names = _names(self._terms, self.places[dependent])
        if names:
            self._clients.note(f"earlier columns add up to {names}, so these get no weight.")
        self.places = np.delete(self.places, dependent)

    def _minimise(self, penalty: float | None) -> Fit:
        families = [INTERCEPT, *(self._terms[place].family for place in self.places)]
        examples = float(self._counts.sum()) / self._task.answers_each
        form = self._form(penalty)
        newton = Newton(self._likelihood, examples, families, form, penalty)
        return newton.fit(partial(self._ask, form))

    def _form(self, penalty: float | None) -> Form:
        columns = 1 + len(self.places)
        longest = _LONGEST_QUICK_SIDE if penalty is None else _LONGEST_SIDE
        if columns > _LONGEST_SIDE:
            return "diagonal"
        scores = len(self._likelihood.contrasts)
        return "full" if scores == 1 or scores * columns <= longest else "shared"

    def _ask(self, form: Form, weights: Tensor) -> Derivatives:
        """Return the clients' total at these weights. A matrix travels as its upper triangle."""
        side = weights.numel() if form == "full" else weights.shape[1]
        shapes = {
            "counts": self._counts.shape,
            "loss": (1,),
            "gradient": tuple(weights.shape),
            "curvature": (side if form == "diagonal" else side * (side + 1) // 2,),
        }
        given = {
            "weights": weights.numpy(),
            "places": self.places,
            "pooled": self._counts,
            "form": np.array(_FORMS.index(form)),
        }
        total = self._clients.total_by_class(_DERIVATIVES, self._model, shapes, given, self._floor)
        curvature = torch.tensor(total["curvature"])
        if form != "diagonal":
            upper = curvature.new_zeros(side, side)
            upper[*torch.triu_indices(side, side)] = curvature
            curvature = upper + upper.triu(1).T
        return Derivatives(
            torch.tensor(total["loss"][0]), torch.tensor(total["gradient"]), curvature
        )


def _batches(local: Local, is_reported: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the features, targets and groups of the reported examples. No group is divided."""
    examples = local.examples
    distinct, groups = groups_of(examples).unique(return_inverse=True)
    count = min(math.ceil(len(examples) / _ROWS_AT_ONCE), len(distinct))
    for number in range(count):
        rows = groups % count == number
        features = local.model.extract(examples.inputs[rows.to(examples.device)]).cpu()
        kept = rows & is_reported
        yield features[is_reported[rows]], examples.labels.cpu()[kept], groups[kept]


def _designs(local: Local, is_reported: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a column of ones beside the features that are fitted, with the targets."""
    places = torch.tensor(local.received["places"])
    for features, targets, groups in _batches(local, is_reported):
        terms = _terms_of(local.model, features.shape[1])
        fitted = [terms[place] for place in places.tolist()]
        shown = design.without_rare_values(features[:, places], fitted, groups, fewest_shown(local))
        yield F.pad(shown.double(), (1, 0), value=1.0), targets


def _terms_of(model: Classifier, width: int) -> list[Term]:
    """Return what each feature stands for, as far as the model's modality can say."""
    terms = model.inputs.terms(model.spec.architecture)
    return terms or [Term("")] * width


def _names(terms: list[Term], chosen: Array) -> str:
    """Return the names of those that have one, among the terms at a mask or at some places."""
    names = np.array([term.name for term in terms])[chosen]
    return some([str(name) for name in names if name], 10)


def _released(
    model: Arrays, likelihood: Likelihood, weights: Tensor, places: Array, width: int
) -> Arrays:
    """Return the model with the fit as its head."""
    by_output = likelihood.contrasts.T @ weights
    weight = by_output.new_zeros(len(by_output), width)
    weight[:, places] = by_output[:, 1:]
    bias = by_output[:, 0] if likelihood.balances else by_output[:, 0] + likelihood.baseline
    head = to_arrays({"weight": weight.float(), "bias": bias.float()})
    model = with_head(without((POWER, OFFSET), model), head)
    is_possible = likelihood.baseline.isfinite()
    return model if is_possible.all() else model | to_arrays({OFFSET: is_possible.float().log()})
