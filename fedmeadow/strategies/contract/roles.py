"""The roles that a method can play. Each is called from one place, and `Part` joins them."""

from collections.abc import Iterable
from functools import reduce
from operator import iadd
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.reducer import Reducer
from fedmeadow.strategies.contract.sub_model import Indices, SubModel
from fedmeadow.strategies.contract.views import (
    Clients,
    Cohort,
    Local,
    Outcome,
    Proceed,
    Release,
    Round,
    Update,
)


class ClientRole:
    """What a method does at a client. The NumPyClient calls it."""

    # True if it uses `local.private`.
    keeps_state: bool = False
    # True if it runs the model that it receives in evaluation mode.
    predicts_locally: ClassVar[bool] = False
    # True if the cohort is one client that trains on everyone's data. Simulation only.
    pools_data: ClassVar[bool] = False

    def train(self, local: Local, proceed: Proceed) -> Trained:
        """Wrap local training: change `local.plan`, call `proceed`, then keep or send things."""
        return proceed()

    def withholds(self, name: str) -> bool:
        """Whether clients keep this array of the model out of their replies."""
        return False

    def change_contribution(self, contribution: Contribution, local: Local) -> Contribution:
        """Change the delta or the statistics before they leave the client, as clipping would."""
        return contribution

    def answer(self, question: str, local: Local) -> Arrays:
        """Reply to `Clients.total` with arrays that add up across clients."""
        raise ValueError(f"{type(self).__name__} asks no question '{question}'")

    def personalise(self, local: Local, release: Release) -> None:
        """Turn `local.model`, the released model, into this client's own."""


class RoundRole:
    """What a method does on the server in each round, in the order in which it is asked."""

    # True if it needs all of a round's updates at once. They are then spilled to disk.
    needs_cohort: ClassVar[bool] = False
    # True if it reads each client's model in `refine`. They are spilled likewise.
    reads_models: ClassVar[bool] = False
    # True if `weight` reads nothing but its update, so that a client can call it in a secure sum.
    weighs_at_client: ClassVar[bool] = False

    def payload(self) -> Arrays:
        """What clients get beside the model, as `local.received`."""
        return {}

    def expects(self, model: Arrays) -> Shapes:
        """What every client must put in `local.sent`."""
        return {}

    def make_reducer(self, scratch: Path | None) -> Reducer | None:
        """With `Slot.WEIGHTS` and `Slot.COMBINE`: a new reducer, in place of the weighted mean.

        `scratch` is a folder for its files, or None for the system's.
        """
        return None

    def check(self, update: Update) -> None:
        """Raise ValueError to drop a reply."""

    def weight(self, update: Update) -> float:
        """A client's weight in the mean. A part with `Slot.WEIGHTS` overrules the others."""
        return update.samples

    def coefficients(self, cohort: Cohort, round_: Round) -> Array:
        """With `Slot.WEIGHTS` and `needs_cohort`: each update's factor, given all of them."""
        weights = np.array([self.weight(update) for update in round_.updates], dtype=np.float64)
        return np.asarray(weights / weights.sum())

    def combine(self, cohort: Cohort, coefficients: Array, round_: Round) -> Arrays:
        """With `Slot.COMBINE` and `needs_cohort`: the flat delta of each trainable array."""
        return {name: weighted_sum(cohort.deltas(name), coefficients) for name in cohort.names}

    def correct(self, delta: Arrays, round_: Round) -> Arrays:
        """Change the cohort's delta of the trainable arrays, before the server's step."""
        return delta

    def step(self, delta: Arrays) -> Arrays:
        """With `Slot.STEP`: what to add to the trainable arrays, given the cohort's delta."""
        return delta

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        """Work on the new global model, after every round."""
        return model


class RunRole:
    """What a method does on the server before the first round and after the last."""

    # True if its finish fits a new global head, whatever the head was before.
    fits_head: ClassVar[bool] = False

    def begin(self, model: Arrays) -> Arrays:
        """The model to start from. Not called again on resuming."""
        return model

    def advise(self, model: Arrays) -> list[str]:
        """What the user should know before training starts."""
        return []

    def finish(self, model: Arrays, clients: Clients) -> Arrays | None:
        """Work on the model once, after the last round. None if this part has no finish."""
        return None

    @property
    def least_reported(self) -> int:
        """The fewest examples of a class that a client must hold for `answer` to cover it."""
        return 1

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        """Raise ValueError for an `answer` that cannot be. In a secure sum it is the total.

        `announced` has a row for each client in it: its training examples of each class.
        """

    def alternatives(self, model: Arrays) -> dict[str, Arrays]:
        """Other predictors made from the global model, to be scored but not released."""
        return {}

    def measure(self, outcome: Outcome, clients: Clients) -> dict[str, Any]:
        """Findings for summary.json, as plain JSON."""
        return {}


class SubModelRole:
    """When clients train sub-models, a method's own arrays must be cut to fit each of them."""

    def window(self, indices: Indices) -> Indices:
        """A sub-model's indices, if this part replaces the linear head with other arrays."""
        return indices

    def narrow(self, payload: Arrays, share: SubModel) -> Arrays:
        """The payload for a client that trains only this sub-model."""
        return payload

    def widen(self, sent: Arrays, share: SubModel, model: Arrays) -> Arrays:
        """What such a client sent, in the shapes that `expects` names."""
        return sent


def weighted_sum(terms: Iterable[Array], weights: Array) -> Array:
    total: Array = reduce(iadd, (w * term for w, term in zip(weights, terms, strict=True)))
    return total
