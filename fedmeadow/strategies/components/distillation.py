"""Distillation on the server: the clients' models teach their aggregate, on proxy examples.

Each `Distiller` brings one loss term. The first of them runs one optimiser over the sum.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from fedmeadow.common.arrays import Arrays, Shapes, nest, unnest
from fedmeadow.common.config.settings import GENERATOR, Distill, Experiment
from fedmeadow.common.device import pick_device
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import BACKBONE, HEAD, Classifier, to_arrays, trainable
from fedmeadow.common.models.modes import batch_statistics, is_normalised, scaled
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.seeds import derive_seed
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.components.generator import STUDENT_STEPS, ProxyGenerator
from fedmeadow.strategies.contract.composition import has_global_head
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import OffersAlternatives, policy_of, trains_alone
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Local, Proceed, Round

_COUNTS = "counts"
_GENERATOR = "generator/"
_UNDISTILLED = "undistilled/"

Targets = dict[str, Tensor]  # by group: the mean of its teachers' outputs on one batch


@dataclass(frozen=True)
class Outputs:
    """A model's features and logits for one batch."""

    features: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Student:
    """A model that learns. A narrow one uses its `parent`'s first channels, which then learn."""

    model: Classifier
    sub_model: SubModel
    parent: Classifier | None = None

    def __call__(self, inputs: Tensor) -> Outputs:
        if self.parent is None:
            return forward(self.model, inputs)
        shapes = self.sub_model.shapes
        whole = self.parent.named_parameters()
        weights = {name: weight[tuple(map(slice, shapes[name]))] for name, weight in whole}
        features = functional_call(self.model.backbone, unnest(BACKBONE, weights), inputs)
        logits = functional_call(self.model.head, unnest(HEAD, weights), features)
        return Outputs(features, logits)


@dataclass(frozen=True)
class Term:
    """One distiller's loss for one student, and what it learns beside the student."""

    loss: Callable[[Outputs, Targets], Tensor]
    learnt: Mapping[str, Tensor] = field(default_factory=dict)  # by name in the part's state
    rate: float = 1.0  # at which those learn, as a multiple of `distill.lr`


def soft_divergence(target: Tensor, scores: Tensor, temperature: float) -> Tensor:
    """Return T^2 * KL(softmax(target / T) || softmax(scores / T)), as a mean over the batch."""
    log_p, log_q = (F.log_softmax(x / temperature, dim=1) for x in (target, scores))
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(1).mean()


def require_proxy(method: str, experiment: Experiment, generator: bool) -> None:
    """Raise InputError unless `distill.proxy` names examples that the server may use.

    `generator` is whether the server has the whole models that a generator is trained against.
    """
    proxy = experiment.distill.proxy
    if experiment.data.kind in ("table", "text") and proxy in ("", GENERATOR):
        raise InputError(
            f"'{method}' needs proxy examples, and the generator makes only images. Set "
            "distill.proxy to a file of unlabelled rows."
        )
    if not proxy or (proxy == GENERATOR and not generator):
        other = f', or to "{GENERATOR}"' if generator else ""
        raise InputError(
            f"'{method}' needs proxy images. Set distill.proxy to any source of unlabelled "
            f"images{other}."
        )
    if proxy in experiment.data.sources:
        raise InputError(
            "distill.proxy is also in data.source, but the server must not see the clients' "
            "examples. Choose other ones."
        )


class Distiller(OffersAlternatives):
    """A method that distils on the server. A subclass fills in `group`, `lesson` and `term`."""

    def group(self, client: str, sub_model: SubModel) -> str:
        """Return the name of a teacher's group. The teachers of one group are averaged."""
        raise NotImplementedError

    def lesson(self, outputs: Outputs) -> Tensor:
        """Return what is taken from a teacher's outputs."""
        raise NotImplementedError

    def term(self, student: SubModel, groups: Mapping[str, SubModel], device: torch.device) -> Term:
        """Return one student's loss, given a teacher's sub-model for each group."""
        raise NotImplementedError

    def objects_to(self, other: Part) -> str | None:
        return "distillation needs the clients' models" if trains_alone(other) else None

    def require(self, experiment: Experiment, real: bool) -> None:
        require_proxy(self.name, experiment, generator=has_global_head(self.companions, False))

    def payload(self) -> Arrays:
        return {_COUNTS: np.array(True)} if self._generates else {}

    def expects(self, model: Arrays) -> Shapes:
        return {_COUNTS: (len(self.federation.spec.classes),)} if self._generates else {}

    def train(self, local: Local, proceed: Proceed) -> Trained:
        if _COUNTS in local.received:
            local.sent.update(to_arrays({_COUNTS: local.class_counts()}))
        return proceed()

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        distillers = [part for part in self.companions if isinstance(part, Distiller)]
        if self is not distillers[0] or not self.federation.experiment.distill.epochs:
            return model
        # A run that is extended and shortened again must not show an earlier last round's.
        self.state = {k: v for k, v in self.state.items() if not k.startswith(_UNDISTILLED)}
        if round_.number == self.federation.experiment.rounds:
            self.state |= nest(_UNDISTILLED, model)
        return _Session(distillers, model, round_).run()

    def alternatives(self, model: Arrays) -> dict[str, Arrays]:
        before = unnest(_UNDISTILLED, self.state)
        return {"before-last-distillation": before} if before else {}

    @property
    def _generates(self) -> bool:
        leads = self is next(part for part in self.companions if isinstance(part, Distiller))
        return leads and self.federation.experiment.distill.proxy == GENERATOR


class _Session:
    """One round's distillation. One teacher is in memory at a time."""

    def __init__(self, distillers: list[Distiller], model: Arrays, round_: Round) -> None:
        self._distillers = distillers
        self._model = model
        self._round = round_
        self._lead = distillers[0]
        federation = distillers[0].federation
        self._settings: Distill = federation.experiment.distill
        self._device = pick_device("cpu" if federation.experiment.train.device == "cpu" else "auto")
        whole = SubModel.whole(federation.spec, model)
        self._sub_models = {u.name: round_.sub_models.get(u.name, whole) for u in round_.updates}
        self._widest = [whole]
        policy = policy_of(self._lead.companions)
        if policy:
            # A family with no reply sits out: its head would fall behind its features.
            replied = {sub_model.spec.architecture for sub_model in self._sub_models.values()}
            widest = {spec.architecture: spec for spec in reversed(policy.variants)}
            self._widest = [policy.sub_model(widest[name], 1) for name in sorted(replied)]
        self._blanks: dict[ModelSpec, Classifier] = {}
        self._generator: ProxyGenerator | None = None

    def run(self) -> Arrays:
        models = list(map(self._aggregate_as, self._widest))
        if any(part.declares.freezes_head for part in self._lead.companions):
            for model in models:
                model.head.requires_grad_(False)
        students = [*chain(*map(self._students, models, self._widest))]
        terms = [self._terms(student.sub_model) for student in students]
        lr = self._settings.lr
        groups: list[dict[str, Any]] = [{"params": trainable(model)} for model in models]
        for term in chain(*terms):
            if term.learnt:
                rate = min(lr * term.rate, torch.finfo(torch.float32).max)
                groups.append({"params": list(term.learnt.values()), "lr": rate})
        weights = [weight for group in groups for weight in group["params"]]
        kind = torch.optim.Adam if self._settings.optimiser == "adam" else torch.optim.SGD
        optimiser = kind(groups, lr=lr)
        losses = []
        # Without normalisation, a step that is too long makes the next gradient longer still.
        clip = 0 if all(map(is_normalised, models)) else self._settings.clip
        with ExitStack() as modes:
            for student in students:
                modes.enter_context(as_in_training(student.model, student.sub_model))
            for inputs, targets in self._steps(models[0]):
                total = torch.zeros((), device=self._device)
                for student, its_terms in zip(students, terms, strict=True):
                    outputs = student(inputs)
                    for term, target in zip(its_terms, targets, strict=True):
                        total = total + term.loss(outputs, target)
                optimiser.zero_grad()
                total.backward()
                if clip:
                    torch.nn.utils.clip_grad_norm_(weights, clip)
                optimiser.step()
                losses.append(total.detach())
        history = torch.stack(losses)
        if not all(tensor.isfinite().all() for tensor in (history, *weights)):
            self._round.log["undone"] = 1
            return self._model
        self._round.log.update(first_loss=float(history[0]), last_loss=float(history[-1]))
        return self._keep(models, terms)

    def _students(self, model: Classifier, widest: SubModel) -> Iterator[Student]:
        """Yield a family's widest model and, if asked for, the narrower ones that it holds."""
        yield Student(model, widest)
        policy = policy_of(self._lead.companions)
        if policy and self._settings.widths == "all":
            for spec in policy.variants:
                if spec.architecture == widest.spec.architecture and spec != widest.spec:
                    sub_model = policy.sub_model(spec, 1)
                    yield Student(self._aggregate_as(sub_model), sub_model, model)

    def _aggregate_as(self, sub_model: SubModel) -> Classifier:
        return self._build(sub_model.spec).adopt(sub_model.cut(self._model))

    def _terms(self, student: SubModel) -> list[Term]:
        return [part.term(student, self._groups(part), self._device) for part in self._distillers]

    def _keep(self, models: list[Classifier], terms: list[list[Term]]) -> Arrays:
        """Return the model with the students' parameters, but without the proxy's statistics."""
        distilled = self._model
        for model, sub_model in zip(models, self._widest, strict=True):
            learnt = dict(model.named_parameters(remove_duplicate=False))  # tied ones too
            distilled = sub_model.fill(distilled, to_arrays(learnt))
        for of_student in terms:
            for part, term in zip(self._distillers, of_student, strict=True):
                part.state |= to_arrays(term.learnt)
        if self._generator:
            self._lead.state |= nest(_GENERATOR, self._generator.arrays())
        return distilled

    def _steps(self, student: Classifier) -> Iterator[tuple[Tensor, list[Targets]]]:
        settings = self._settings
        seed = self._lead.federation.experiment.seed
        if settings.proxy == GENERATOR:
            yield from self._generated_steps(student, derive_seed(seed, self._round.number))
            return
        batches = self._lead.federation.proxy_batches(self._round.number, self._device)
        targets = self._teach(batches, student.preprocessing)
        # Teachers that see the images as they are teach the student to ignore a small shift.
        draws = torch.Generator().manual_seed(derive_seed(seed, "shift", self._round.number))
        for _ in range(settings.epochs):
            for batch, of_batch in zip(batches, targets, strict=True):
                moved = student.inputs.shift(batch, settings.shift, draws)
                yield student.preprocessing(moved), of_batch

    def _generated_steps(
        self, student: Classifier, seed: int
    ) -> Iterator[tuple[Tensor, list[Targets]]]:
        counts = np.stack([self._round.sent[client][_COUNTS] for client in self._sub_models])
        state = unnest(_GENERATOR, self._lead.state)
        self._generator = ProxyGenerator(student.spec, counts, state, seed, self._device)
        for _ in range(self._settings.generator_steps):
            teachers = (partial(_logits, teacher) for teacher in self._teachers())
            count = self._settings.batch_size
            inputs = self._generator.advance(partial(_logits, student), teachers, count)
            [targets] = self._teach([inputs], torch.nn.Identity())
            yield from [(inputs, targets)] * (STUDENT_STEPS * self._settings.epochs)

    @torch.no_grad()
    def _teach(self, batches: list[Tensor], normalise: torch.nn.Module) -> list[list[Targets]]:
        """Return each distiller's targets, for each batch."""
        means: dict[int, list[Targets]] = {}
        groups = [
            [part.group(*pair) for pair in self._sub_models.items()] for part in self._distillers
        ]
        for place, teacher in enumerate(self._teachers()):
            for number, batch in enumerate(batches):
                outputs = forward(teacher, normalise(batch))
                targets = means.setdefault(number, [{} for _ in groups])
                for part, names, of_part in zip(self._distillers, groups, targets, strict=True):
                    lesson = part.lesson(outputs) / names.count(names[place])
                    of_part[names[place]] = of_part.get(names[place], 0) + lesson
        return list(means.values())

    def _teachers(self) -> Iterator[Classifier]:
        assert self._round.cohort is not None
        for client, sub_model in self._sub_models.items():
            if sub_model.spec not in self._blanks:
                self._blanks[sub_model.spec] = self._build(sub_model.spec)
            returned = self._model | self._round.cohort.returned(client)
            teacher = self._blanks[sub_model.spec].adopt(sub_model.cut(returned))
            teacher.requires_grad_(False)
            with as_in_training(teacher, sub_model):
                yield teacher

    def _groups(self, part: Distiller) -> dict[str, SubModel]:
        return {
            part.group(client, sub_model): sub_model
            for client, sub_model in self._sub_models.items()
        }

    def _build(self, spec: ModelSpec) -> Classifier:
        federation = self._lead.federation
        return federation.build(spec, self._device).tune(federation.experiment.model.tune)


def _logits(model: Classifier, inputs: Tensor) -> Tensor:
    return forward(model, inputs).logits


@contextmanager
def as_in_training(model: Classifier, sub_model: SubModel) -> Iterator[None]:
    """Run the model as its clients did: with batch statistics, and with its scaler."""
    statistics = nullcontext(model.eval()) if model.backbone_is_frozen else batch_statistics(model)
    with statistics, scaled(model, sub_model.scale):
        yield


def forward(model: Classifier, inputs: Tensor) -> Outputs:
    """Return the model's outputs for inputs that are preprocessed already."""
    features = model.backbone(inputs)
    return Outputs(features, model.classify(features))
