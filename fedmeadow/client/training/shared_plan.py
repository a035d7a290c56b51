"""The plan with which a client trains for one request, as it passes through the methods' hands."""

import json
from functools import cached_property
from typing import Any

from fedmeadow.common.config.settings import Experiment, Train, validate
from fedmeadow.common.errors import ExperimentError, PrivacyError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.protocol.messages import ROUND_SETTINGS, Request, TrainRequest
from fedmeadow.common.training.loop import learning_rate
from fedmeadow.common.training.plan import Plan


class _Guarded:
    """A field of a `SharedPlan`. It notes which method reads it, and which one sets it."""

    def __init__(self, title: str) -> None:
        self._title = title

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, plan: "SharedPlan | None", _owner: type) -> Any:
        if plan is None:
            return self
        if plan.editor:
            plan.read.add(self._name)
        return vars(plan)[self._name]

    def __set__(self, plan: "SharedPlan", value: Any) -> None:
        if plan.editor:
            author = plan.authors.setdefault(self._name, plan.editor)
            if author != plan.editor and self._name not in plan.read:
                raise ExperimentError(
                    f"'{author}' and '{plan.editor}' cannot be combined: both set "
                    f"{self._title}. Choose one, or build one on `local.plan.{self._name}`."
                )
        vars(plan)[self._name] = value


class SharedPlan(Plan):
    """A method may replace what an earlier one set only after reading it, and so building on it.

    Slots refuse such pairs before a run starts, but only if both methods declare them.

    Attributes:
        editor: The method whose turn it is, or nothing while the plan is carried out.
        read: The fields that it has read.
    """

    editor = ""
    read: set[str]

    criterion: Any = _Guarded("the loss")
    offset: Any = _Guarded("the logits' offset")
    mask: Any = _Guarded("the logits' mask")
    classify: Any = _Guarded("the classifier")
    groups: Any = _Guarded("the parameters to train")
    terms: Any = _Guarded("the loss terms")
    corrections: Any = _Guarded("the gradient's corrections")

    @cached_property
    def authors(self) -> dict[str, str]:
        """The method that first set each field."""
        return {}

    def hand_to(self, method: str) -> None:
        """Make it this method's turn."""
        for name, value in list(vars(self).items()):
            # A list is filled in place, without being set.
            if self.editor and isinstance(value, list) and value:
                self.authors.setdefault(name, self.editor)
        self.editor = method
        self.read = set()


def new_plan(experiment: Experiment, settings: Train, seed: int, model: Classifier) -> SharedPlan:
    """Return the plan that trains a model on its task's loss, with the experiment's augmenting."""
    augment = experiment.data.policy
    return SharedPlan(
        settings,
        seed,
        augment=augment != "none",
        augmentation="crop-flip" if augment == "none" else augment,
        criterion=model.task.criterion,
    )


def settings_for(experiment: Experiment, request: Request) -> Train:
    """Return the experiment's [train] at this round's rate, changed as the request asks."""
    if not isinstance(request, TrainRequest):
        # Personalisation starts afresh: the schedule's last rate may be next to nothing.
        return experiment.train
    rate = learning_rate(experiment.train, max(request.round, 1), experiment.rounds)
    scheduled = experiment.train.changed(lr=rate)
    changes = json.loads(request.settings)
    if not changes:
        return scheduled
    if experiment.privacy.epsilon:
        raise PrivacyError("The privacy budget was laid out for the experiment's own [train].")
    fixed = sorted(changes.keys() - set(ROUND_SETTINGS))
    if fixed:
        raise ExperimentError(f"A request cannot change train.{fixed[0]}.")
    if "epochs" in changes:  # the experiment's steps would overrule them
        scheduled = scheduled.changed(steps=0)
    return validate(Train, scheduled.model_dump() | changes, "train.")
