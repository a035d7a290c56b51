"""The method `fedmd`."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.proxy import sample_proxy
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.algorithms.local import LocalOnly
from fedmeadow.strategies.components.distillation import require_proxy
from fedmeadow.strategies.components.heads.head_tools import plain_plan
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.roles import SubModelPolicy
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Clients, Local, Proceed, Round


class FedMD(LocalOnly, SubModelPolicy):
    """FedMD (Li and Wang, 2019): clients keep their models, and share logits on proxy examples.

    A round's message holds the last sample with its consensus, and the next sample.
    """

    name = "fedmd"
    declares = Declaration(
        why_not_private="distillation reads each client's own model or logits",
        uses_proxy=True,
        withholds=LocalOnly.declares.withholds,
    )
    slots = LocalOnly.slots | SubModelPolicy.slots

    def require(self, experiment: Experiment, real: bool) -> None:
        require_proxy(self.name, experiment, generator=False)
        if modality_named(experiment.data.kind).settings.brings_weights:
            raise InputError("'fedmd' shares no weights, so no site would get the text encoder.")

    def train(self, local: Local, proceed: Proceed) -> Trained:
        received = to_tensors(local.received, local.examples.device)

        def digest_then_revisit() -> Trained:
            if "consensus" in received:
                plan = replace(plain_plan(local, 1), augment=False, criterion=F.l1_loss)
                train(local.model, Examples(received["last"], received["consensus"]), plan)
            return proceed()

        trained = super().train(local, digest_then_revisit)
        with torch.no_grad():
            logits = local.model.classify(local.model.extract(received["next"]))
        local.sent.update(to_arrays({"logits": logits}))
        return trained

    @cached_property
    def variants(self) -> list[ModelSpec]:
        return list(dict.fromkeys(self.federation.assigned.values()))

    def sub_model(self, spec: ModelSpec, number: int) -> SubModel:
        return SubModel(spec, {})

    def payload(self) -> Arrays:
        done = int(self.state.get("round", 0))
        last = {"last": self._sample(done), "consensus": self.state["consensus"]} if done else {}
        return last | {"next": self._sample(done + 1)}

    def expects(self, model: Arrays) -> Shapes:
        count = min(self.federation.experiment.distill.samples, len(self.federation.proxy.inputs))
        return {"logits": (count, len(self.federation.spec.classes))}

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        consensus = (round_.totals["logits"] / len(round_.updates)).astype(np.float32)
        self.state = {"consensus": consensus, "round": np.array(round_.number)}
        return model

    def extract(self, model: Arrays, spec: ModelSpec, clients: Clients) -> Arrays:
        return build_model(spec, self.federation.experiment.seed).arrays()

    def _sample(self, number: int) -> Array:
        experiment = self.federation.experiment
        images = self.federation.proxy.inputs
        return sample_proxy(images, experiment.distill.samples, experiment.seed, number)
