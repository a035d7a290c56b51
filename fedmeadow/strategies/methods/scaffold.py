"""SCAFFOLD (Karimireddy et al., 2020): correct each gradient by c - c_k, two control variates."""

import numpy as np

from fedmeadow.common.arrays import Arrays, Shapes, is_parameter
from fedmeadow.common.models.classifier import to_tensors
from fedmeadow.common.training import Trained
from fedmeadow.strategies.part import Local, Part, Proceed, Round, Slot, Update


class Scaffold(Part):
    name = "scaffold"
    slots = frozenset({Slot.WEIGHTS})
    keeps_state = True

    def expects(self, model: Arrays) -> Shapes:
        return {name: array.shape for name, array in model.items() if is_parameter(name, array)}

    def payload(self) -> Arrays:
        return self.state  # empty, and so zero, in round 1

    def train(self, local: Local, proceed: Proceed) -> Trained:
        c, own = local.received, local.private
        drift = to_tensors({k: c[k] - own.get(k, 0) for k in c}, local.examples.device)
        weights, corrected = dict(local.model.named_parameters()), set[str]()
        start = {name: weight.detach().clone() for name, weight in weights.items()}

        def correct() -> None:
            for name, weight in weights.items():
                if weight.grad is not None:
                    weight.grad += drift.get(name, 0)
                    corrected.add(name)

        local.plan.corrections.append(correct)
        trained = proceed()
        # Effective steps, or momentum would make the variates 1 / (1 - momentum) times too large.
        distance = trained.effective_steps * local.plan.settings.lr
        for name, shape in self.expects(local.model.arrays()).items():
            change = np.zeros(shape, np.float32)
            if name in corrected:  # a frozen or private head must not show in the reply
                moved = (start[name] - weights[name].detach()).cpu().numpy()
                change += moved / distance - c.get(name, 0)
            local.sent[name], own[name] = change, own.get(name, 0) + change
        return trained

    def weight(self, update: Update) -> float:
        return 1

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        self.state = {
            name: np.asarray(self.state.get(name, 0) + total / round_.population, np.float32)
            for name, total in round_.totals.items()
        }
        return model
