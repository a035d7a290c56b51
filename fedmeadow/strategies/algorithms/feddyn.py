"""The method `feddyn`."""

import numpy as np
from pydantic import Field

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.table import Table
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.common.training.plan import Trained, pull_towards, snapshot
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot, overrides
from fedmeadow.strategies.contract.roles import SubModelPolicy
from fedmeadow.strategies.contract.views import Local, Proceed, Round


class FedDyn(Part):
    """FedDyn (Acar et al., 2021): a pull that shifts until the clients' optima are the global one.

    A client keeps the sum of its deltas, which is the paper's gradient divided by -alpha. The
    server keeps the mean of those sums over all clients.
    """

    name = "feddyn"
    declares = Declaration(
        tasks=ANY_TASK, why_not_private="the server's correction would add up every round's noise"
    )
    slots = frozenset({Slot.WEIGHTS, Slot.COMBINE, Slot.STEP})
    keeps_state = True

    class Options(Table):
        alpha: float = Field(0.01, gt=0)
        """The strength of the pull."""

    options: Options

    def objects_to(self, other: Part) -> str | None:
        keeps_some = other.declares.withholds or overrides(other, "keeps_local")
        if keeps_some or isinstance(other, SubModelPolicy):
            return "its correction needs clients that all share one whole model"
        return None

    def train(self, local: Local, proceed: Proceed) -> Trained:
        start = snapshot(local.model)
        drift = to_tensors(local.private, local.examples.device)
        anchors = {name: weight - drift.get(name, 0) for name, weight in start.items()}
        local.plan.corrections.append(pull_towards(anchors, self.options.alpha))
        trained = proceed()
        weights = dict(local.model.named_parameters())
        local.private.update(to_arrays({name: weights[name] - anchors[name] for name in anchors}))
        return trained

    def correct(self, delta: Arrays, round_: Round) -> Arrays:
        share = self._share_of_examples(round_)
        self.state = {
            name: np.asarray(self.state.get(name, 0) + share * move, np.float32)
            for name, move in delta.items()
        }
        return {name: move + self.state[name] for name, move in delta.items()}

    def _share_of_examples(self, round_: Round) -> float:
        """Return the cohort's share of all clients' training examples."""
        federation = self.federation
        everyones = federation.class_counts("train").sum() / federation.task.answers_each
        if round_.summed:
            return float(round_.summed.samples / everyones)
        return float(sum(update.samples for update in round_.updates) / everyones)
