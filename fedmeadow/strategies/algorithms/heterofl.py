"""The method `heterofl`."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from pydantic import Field

from fedmeadow.common.arrays import Array, Arrays, Shapes, nest
from fedmeadow.common.config.table import Table
from fedmeadow.common.models.build import build_model
from fedmeadow.common.models.classifier import BACKBONE, to_arrays
from fedmeadow.common.models.modes import scaled
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.components.static_norm import (
    check_norm_sums,
    norm_sums,
    use_own_statistics,
    with_pooled_statistics,
)
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import Adviser, FitsSubModels, SubModelPolicy
from fedmeadow.strategies.contract.sub_model import SubModel, window
from fedmeadow.strategies.contract.views import Clients, Local, Proceed, Update

HELD = "held"


class HeteroFL(SubModelPolicy, Adviser):
    """HeteroFL (Diao et al., 2021): each client trains the first channels of every layer.

    With several architectures, the global model holds one model of each family.
    """

    name = "heterofl"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="sub-models need BatchNorm statistics, which are withheld",
        needs_trained_backbone="a slice of a backbone must be trained",
    )

    class Options(Table):
        scaler: bool = True
        """Divide a narrow layer's output by its width."""
        masked_loss: bool = False
        """Zero the logits of a client's absent classes, and leave their rows alone."""
        clip: float = Field(1.0, ge=0)
        """The largest gradient norm, where `train.clip` is 0."""

    options: Options

    def __init__(self, options: Table | None = None) -> None:
        super().__init__(options)
        if self.options.masked_loss:  # it masks the classes that a client lacks
            self.declares = replace(self.declares, tasks=Part.declares.tasks)

    def train(self, local: Local, proceed: Proceed) -> Trained:
        plan = local.plan
        plan.settings = plan.settings.changed(clip=plan.settings.clip or self.options.clip)
        if self.options.masked_loss:
            held = plan.mask = (local.class_counts() > 0).float()
        predicts = any(part.declares.predicts_locally for part in self.companions)
        if predicts and not plan.settings.freeze_norm:
            use_own_statistics(local)
        with scaled(local.model, self._scale(local.model.spec)):
            trained = proceed()
        if self.options.masked_loss:
            local.sent.update(to_arrays({HELD: held}))
        return trained

    def answer(self, question: str, local: Local) -> Arrays:
        return norm_sums(local)

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        check_norm_sums(answer, float(announced.sum()))

    @cached_property
    def variants(self) -> list[ModelSpec]:
        model = self.federation.experiment.model
        federation = self.federation
        return [
            federation.spec.variant(family, width)
            for family in dict.fromkeys(model.names)
            for width in sorted({1.0, *model.widths}, reverse=True)
            if width <= self._widest(family)
        ]

    def advise(self, model: Arrays) -> list[str]:
        advice = []
        limits = self.federation.limits
        for spec in self.variants:
            if spec == self._whole(spec) and spec.width < 1:
                advice.append(f"the widest {spec.architecture} is of width {spec.width:g}, not 1.")
            able = sum(limit >= spec.width for limit in limits.values())
            if able < len(limits):
                advice.append(
                    f"{able} of {len(limits)} clients will run {spec.title}. Its statistics and "
                    "scores cover only those."
                )
        return advice

    def begin(self, model: Arrays) -> Arrays:
        families: Arrays = {}
        for spec in dict.fromkeys(map(self._whole, self.variants)):
            full = spec.variant(width=1.0)
            prefix = self._prefix(spec)
            arrays = build_model(full, self.seed).arrays() if prefix else model
            families |= nest(prefix, SubModel(spec, window(full, spec, 0)).cut(arrays))
        return families

    def sub_model(self, spec: ModelSpec, number: int) -> SubModel:
        indices = window(self._whole(spec), spec, self._start(number))
        for part in self.companions:
            if isinstance(part, FitsSubModels):
                indices = part.window(indices)
        return SubModel(spec, indices, self._prefix(spec), self._scale(spec))

    def expects(self, model: Arrays) -> Shapes:
        return {HELD: (len(self.federation.spec.classes),)} if self.options.masked_loss else {}

    def held(self, sub_model: SubModel, sent: Arrays) -> SubModel:
        return replace(sub_model, classes=np.flatnonzero(sent[HELD])) if sent else sub_model

    def weight(self, update: Update) -> float:
        return 1

    def extract(self, model: Arrays, spec: ModelSpec, clients: Clients) -> Arrays:
        sub_model = self.sub_model(spec, 1)
        arrays = sub_model.cut(model)
        if sub_model.scale != 1 and not any(name.endswith("running_mean") for name in arrays):
            # It was trained with the scaler, so the scaler goes into its weights.
            return {
                k: a * sub_model.scale if k.startswith(BACKBONE) else a for k, a in arrays.items()
            }
        return with_pooled_statistics(arrays, clients)

    def _start(self, number: int) -> int:
        return 0

    def _widest(self, family: str) -> float:
        """Return the widest client's width. Channels beyond it would stay at their random start."""
        return max(
            spec.width for spec in self.federation.assigned.values() if spec.architecture == family
        )

    def _whole(self, spec: ModelSpec) -> ModelSpec:
        return next(whole for whole in self.variants if whole.architecture == spec.architecture)

    def _prefix(self, spec: ModelSpec) -> str:
        return self.federation.prefix_of(spec.architecture)

    def _scale(self, spec: ModelSpec) -> float:
        """Return the scaler's factor. Private weights get none, as `extract` never sees them."""
        return 1 / spec.width if self.options.scaler and not self.has_private_models else 1.0
