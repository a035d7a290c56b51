"""The method `scaffold`."""

from collections import Counter

import numpy as np
from torch import Tensor

from fedmeadow.common.arrays import Arrays, Role, Shapes, check_arrays, shapes_of
from fedmeadow.common.models.classifier import to_tensors
from fedmeadow.common.training.plan import GradientTerm, Trained, snapshot
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, overrides
from fedmeadow.strategies.contract.roles import FitsSubModels, policy_of, trains_alone
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Local, Proceed, Round, Update


def _constant(_parameter: Tensor, drift: Tensor) -> Tensor:
    return drift


class Scaffold(FitsSubModels):
    """SCAFFOLD (Karimireddy et al., 2020): correct each gradient by control variates, c - c_k."""

    name = "scaffold"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="it sends control variates without noise",
        weighs_at_client=True,
        needs_sgd="it takes a delta over the rate for a mean gradient",
    )
    keeps_state = True

    def objects_to(self, other: Part) -> str | None:
        if trains_alone(other) or other.declares.pools_data:
            return "control variates need several clients that share a model"
        if overrides(other, "make_reducer"):
            return "the server's control variate must stay the mean of the clients' own"
        return None

    def expects(self, model: Arrays) -> Shapes:
        return shapes_of(self.layout_of(model).select(model, Role.TRAINABLE))

    def payload(self) -> Arrays:
        return self.state  # empty, and so zero, in round 1

    def narrow(self, payload: Arrays, sub_model: SubModel) -> Arrays:
        return sub_model.cut(payload)

    def widen(self, sent: Arrays, sub_model: SubModel, model: Arrays) -> Arrays:
        zeros = {name: np.zeros(shape, np.float32) for name, shape in self.expects(model).items()}
        check_arrays(sent, shapes_of(sub_model.cut(zeros)))
        return sub_model.fill(zeros, sent)

    def train(self, local: Local, proceed: Proceed) -> Trained:
        c = local.received
        c_k = local.private
        start = snapshot(local.model)
        drift = {name: c[name] - c_k.get(name, 0) for name in c if name in start}
        correction = GradientTerm(_constant, to_tensors(drift, local.examples.device))
        local.plan.corrections.append(correction)
        trained = proceed()
        # Effective steps, or momentum would make the variates 1 / (1 - momentum) times too large.
        distance = trained.effective_steps * local.plan.settings.lr
        weights = local.model.state_dict()
        for name, weight in local.model.own_layout().select(weights, Role.TRAINABLE).items():
            change = np.zeros(weight.shape, np.float32)
            if name in correction.reached:  # a head that is private or idle must not show here
                moved = (start[name] - weight).cpu().numpy()
                change += moved / distance - c.get(name, 0)
            local.sent[name] = change
            c_k[name] = c_k.get(name, 0) + change
        return trained

    def weight(self, update: Update) -> float:
        return 1

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        holders = self._holders(round_)
        self.state = {
            name: np.asarray(self.state.get(name, 0) + total / holders[name], np.float32)
            for name, total in round_.totals.items()
        }
        return model

    def _holders(self, round_: Round) -> Arrays:
        """Return how many clients train each coordinate, since c is the mean over those."""
        policy = policy_of(self.companions)
        if not policy:
            return dict.fromkeys(round_.totals, np.array(round_.population))
        holders = {name: np.zeros(total.shape) for name, total in round_.totals.items()}
        for spec, count in Counter(self.federation.assigned.values()).items():
            policy.sub_model(spec, round_.number).cover(holders, count)
        return {name: count.clip(min=1) for name, count in holders.items()}
