"""Outside methods as they were written for 0.2. They use every documented hook."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from fedmeadow.methods import Part, Slot


class Everything(Part):
    name = "everything"
    slots = frozenset({Slot.WEIGHTS, Slot.STEP, Slot.PERSONAL})
    keeps_state = True

    def begin(self, model):
        self.state["pull"] = np.array(len(model["head.bias"]) / 100)
        return model

    def payload(self):
        return self.state

    def expects(self, model):
        return {"brightness": ()}

    def train(self, local, proceed):
        plan, weight = local.plan, local.model.head.weight
        start, pull = weight.detach().clone(), float(local.received["pull"])
        plan.criterion = partial(F.cross_entropy, label_smoothing=0.1)
        plan.terms.append(lambda batch: 0.01 * batch.features.square().mean())
        plan.corrections.append(lambda: weight.grad.add_(weight - start, alpha=pull))
        trained = proceed()
        local.sent["brightness"] = local.examples.inputs[:5].float().mean().numpy()
        local.reported["steps"] = trained.effective_steps
        local.private["rounds"] = np.asarray(local.private.get("rounds", 0) + 1)
        return trained

    def check(self, update):
        update.number("steps")

    def weight(self, update):
        return update.samples / update.number("steps")

    def correct(self, delta, round_):
        return {name: move * (1 + 1 / round_.number) for name, move in delta.items()}

    def step(self, delta):
        return {name: 0.5 * move for name, move in delta.items()}

    def refine(self, model, round_):
        self.state["pull"] = np.asarray(round_.totals["brightness"] / 1000)
        return model

    def answer(self, question, local):
        return {"sum": local.model.extract(local.examples.inputs).sum(0).numpy()}

    def finish(self, model, clients):
        width = model["head.weight"].shape[1]
        total = clients.total("features", model, {"sum": (width,)}, {})["sum"]
        mean = (total / clients.class_counts().sum()).astype(np.float32)
        return model | {"head.bias": -model["head.weight"] @ mean}

    def personalise(self, local, release):
        with torch.no_grad():
            local.model.head.bias += int(local.private["rounds"]) * local.class_counts() / 1000
