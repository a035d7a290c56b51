"""The server's side of `glm`: which totals it asks for, and the fit that it makes of them."""

from collections.abc import Callable
from functools import partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.modalities.inputs import Term
from fedmeadow.common.tasks.likelihood import Derivatives, Form, Likelihood
from fedmeadow.common.text import some
from fedmeadow.strategies.components.heads.newton import (
    INTERCEPT,
    Curvature,
    Fit,
    Newton,
    SeparationError,
    dependent_columns,
)
from fedmeadow.strategies.contract.views import Clients

DERIVATIVES = "derivatives"
MEANS = "the features' means"
REPEATS = "the likeness of a group's examples"
LEFT_OUT = "the loss on left-out examples"
FORMS: tuple[Form, ...] = get_args(Form)
SCALES = 2 ** torch.linspace(0, 3, 25, dtype=torch.float64)  # of the logits
_SCALE_DEVIATION = 0.5  # of the prior on a scale's logarithm, without which a few rows decide it
_LONGEST_SIDE = 1500  # of a matrix that travels, which is then 9 MB
_USUAL_PENALTY = 1.0
# From two Hessians of one set of rows, each row follows unless there are far more than columns.
_PATIENTS_A_COLUMN = 2
_MOST_LEVERAGE = 0.9  # beyond it, a fit says too little about left-out examples

Ask = Callable[[Tensor], Derivatives]


class Fitter:
    """The steps of one finish.

    Args:
        likelihood: The loss.
        total: Returns the clients' total for a question, its shapes and what they are given.
        clients: Where its notes go.
        terms: What each of the model's features stands for.
        is_fitted: A mask of the features that get a weight.
        examples: How many the clients report.
        patients: The groups among those.

    Attributes:
        places: Those of the features that it fits.
        penalty: The one that it has taken, or None if the evidence chose them.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        total: Callable[[str, Shapes, Arrays], Arrays],
        clients: Clients,
        terms: list[Term],
        is_fitted: Array,
        examples: int,
        patients: int,
    ) -> None:
        self._likelihood = likelihood
        self._total = total
        self._clients = clients
        self._terms = terms
        self._examples = examples
        self._patients = patients
        self._repeats = 1.0
        self.places = np.flatnonzero(is_fitted)
        self.penalty: float | None = None

    def fit(self, penalty: float | None) -> Fit:
        """Return the fit. Where there is none without a penalty, say why and take one."""
        if penalty != 0:
            return self._minimise(penalty)
        obstacle = self._why_no_hessians()
        if obstacle:
            self._clients.caveat(
                f'an unpenalised fit {obstacle}, so this one has glm.penalty = "auto".'
            )
            return self._minimise(None)
        self.penalty = penalty
        self._drop_collinear()
        try:
            return self._minimise(penalty)
        except SeparationError as error:
            places = self.places[[column - 1 for column in error.columns if column]]
            self._clients.caveat(
                f"{names_of(self._terms, places) or 'the features'} tell some examples' labels for "
                "certain, which is called separation. No unpenalised fit exists, so this one has "
                f"glm.penalty = {_USUAL_PENALTY:g}."
            )
            return self._minimise(_USUAL_PENALTY)

    def scale_for(self, fit: Fit) -> float:
        """Return the factor for the fit's logits that suits new examples best.

        The evidence chooses penalties that rank well, but leaves the fit too unsure of itself
        where classes lie far apart. A penalty that the user has set stays as it is.
        """
        if self.penalty is not None or self._likelihood.is_quadratic:
            return 1.0
        for_each_score = self._repeats * fit.determined / len(fit.weights)
        leverage = for_each_score / self._examples
        bend = float(self._ask("intercept", fit.weights).curvature)
        if leverage > _MOST_LEVERAGE or not bend:
            return 1.0
        pull = np.array(for_each_score / bend / (1 - leverage))
        given = self._given(fit.weights) | {"pull": pull}
        losses = self._total(LEFT_OUT, {"loss": (len(SCALES),)}, given)["loss"]
        prior = (SCALES.log() / _SCALE_DEVIATION).square() / 2
        return float(SCALES[(torch.tensor(losses) / self._repeats + prior).argmin()])

    def _why_no_hessians(self) -> str:
        columns = 1 + len(self.places)
        if len(self._likelihood.contrasts) * columns > _LONGEST_SIDE:
            return f"takes at most {_LONGEST_SIDE:,} weights"
        if self._patients < _PATIENTS_A_COLUMN * columns and not self._likelihood.is_quadratic:
            return f"of {columns:,} terms needs {_PATIENTS_A_COLUMN * columns:,} patients or more"
        return ""

    def _drop_collinear(self) -> None:
        gram = self._ask("shared", self._zeros()).curvature
        dependent = np.array(dependent_columns(gram), int) - 1
        names = names_of(self._terms, self.places[dependent])
        if names:
            self._clients.note(f"earlier columns add up to {names}, so these get no weight.")
        self.places = np.delete(self.places, dependent)

    def _minimise(self, penalty: float | None) -> Fit:
        self.penalty = penalty
        form: Curvature
        ask: Ask
        if penalty is not None and not self._why_no_hessians():
            form = "full"
            ask = partial(self._ask, form)
        elif 1 + len(self.places) > _LONGEST_SIDE:
            form = "diagonal"
            ask = partial(self._ask, form)
        else:
            form, ask = self._with_one_matrix()
        if penalty is None and self._patients < self._examples:
            self._repeats = self._measure_repeats()
        families = [INTERCEPT, *(self._terms[place].family for place in self.places)]
        newton = Newton(self._likelihood, self._examples, families, form, penalty, self._repeats)
        return newton.fit(ask)

    def _with_one_matrix(self) -> tuple[Curvature, Ask]:
        """Ask for the first curvature alone. Later ones are taken to differ by a factor."""
        first = self._ask("shared", self._zeros())
        matrix = first.curvature / first.curvature[0, 0]
        is_wide = 2 * self._examples < len(matrix)
        if is_wide:  # its rank is at most the number of examples
            values, vectors = torch.linalg.eigh(matrix)
            matrix = (vectors * values.clamp(min=0).sqrt()).T[-self._examples :]

        def ask(weights: Tensor) -> Derivatives:
            at = self._ask("intercept", weights) if weights.any() else first
            bend = at.curvature.flatten()[0]
            return at._replace(curvature=matrix * (bend.sqrt() if is_wide else bend))

        return "root" if is_wide else "shared", ask

    def _measure_repeats(self) -> float:
        """Return the design effect: the variance of the gradient by groups over that by examples.

        If a patient's rows counted as independent, the evidence would learn each patient by heart.
        """
        zeros = self._zeros()
        given = self._given(zeros)
        sums = self._total(MEANS, {"sums": (zeros.shape[1],)}, given)["sums"]
        gradient = self._ask("intercept", zeros).gradient.numpy()
        given |= {"means": sums / self._examples, "mean gradient": gradient / self._examples}
        by_group, by_example = self._total(REPEATS, {"squares": (2,)}, given)["squares"]
        return max(float(by_group / by_example), 1.0) if by_example else 1.0

    def _zeros(self) -> Tensor:
        return torch.zeros(len(self._likelihood.contrasts), 1 + len(self.places)).double()

    def _given(self, weights: Tensor) -> Arrays:
        is_exact = np.array(self.penalty is not None, np.uint8)
        return {"weights": weights.numpy(), "places": self.places, "is exact": is_exact}

    def _ask(self, form: Form, weights: Tensor) -> Derivatives:
        """Return the clients' total at these weights. A matrix travels as its upper triangle."""
        side = {"full": weights.numel(), "intercept": 1}.get(form, weights.shape[1])
        is_matrix = form in ("full", "shared")
        shapes = {
            "loss": (1,),
            "gradient": tuple(weights.shape),
            "curvature": (side * (side + 1) // 2 if is_matrix else side,),
        }
        given = self._given(weights) | {"form": np.array(FORMS.index(form))}
        total = self._total(DERIVATIVES, shapes, given)
        curvature = torch.tensor(total["curvature"])
        if is_matrix:
            upper = curvature.new_zeros(side, side)
            upper[*torch.triu_indices(side, side)] = curvature
            curvature = upper + upper.triu(1).T
        return Derivatives(
            torch.tensor(total["loss"][0]), torch.tensor(total["gradient"]), curvature
        )


def names_of(terms: list[Term], chosen: Array) -> str:
    """Return the names of those that have one, among the terms at a mask or at some places."""
    names = np.array([term.name for term in terms])[chosen]
    return some([str(name) for name in names if name], 10)
