"""All that is needed to rebuild a model and feed it, apart from its weights."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, field_validator, model_validator

from fedmeadow.common.config.data_table import Kind
from fedmeadow.common.config.settings import Experiment, Model, Norm
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.modalities.registry import (
    HasInputs,
    modalities,
    modalities_taking,
    modality_named,
)
from fedmeadow.common.modalities.spec import InputReport, InputSpec
from fedmeadow.common.tasks.registry import DEFAULT_TASK, TASKS, make_task

if TYPE_CHECKING:
    from fedmeadow.common.modalities.inputs import Networks
    from fedmeadow.common.tasks.base import Task


class HasTask(BaseModel, frozen=True):
    """A stored record that names a value of `data.task`."""

    task: str = DEFAULT_TASK

    @model_validator(mode="before")
    @classmethod
    def _name_its_task(cls, stored: Any) -> Any:
        """Releases up to 0.3 stored only whether an example has several labels."""
        is_earlier = isinstance(stored, dict) and stored.get("multi_label")
        return stored | {"task": "multi-label"} if is_earlier else stored

    @field_validator("task")
    @classmethod
    def _is_known(cls, task: str) -> str:
        if task not in TASKS:
            raise ValueError(f"the task {task[:40]!r} is not known")
        return task


class ModelSpec(HasInputs, HasTask, frozen=True):
    """A model without its weights.

    Attributes:
        architecture: Its value of `model.name`.
        inputs: The form of its inputs, which its modality defines.
        task: Its value of `data.task`.
        classes: The name of each of its outputs.
        units: The centre and the scale of the head's outputs.
        width: The share of each hidden layer's channels that it has.
        norm: Its value of `model.norm`.
    """

    architecture: str
    inputs: InputSpec
    classes: tuple[str, ...]
    units: tuple[float, float] = (0.0, 1.0)
    width: float = Field(1.0, gt=0, le=1)
    norm: Norm = "batch"

    @property
    def image_size(self) -> int:
        """The side of the images that it takes, or 0 if it takes none."""
        return getattr(self.inputs, "image_size", 0)

    @property
    def channels(self) -> int:
        """The channels of the images that it takes, or 1 if it takes none."""
        return getattr(self.inputs, "channels", 1)

    @property
    def rendering(self) -> Any:
        """How an image becomes the square of bytes that it takes, or None if it takes none."""
        return getattr(self.inputs, "rendering", None)

    @property
    def columns(self) -> tuple[Any, ...]:
        """The schema of each column of a table that it takes, if it takes one."""
        return getattr(self.inputs, "columns", ())

    @property
    def cells(self) -> tuple[str, ...]:
        """What its task counts examples by."""
        return task_of(self).cells

    @property
    def label(self) -> str:
        """Its architecture and width, as a key."""
        return f"{self.architecture}@{self.width!r}"

    @property
    def title(self) -> str:
        """Its architecture and width, for a sentence."""
        return f"{self.architecture} at width {self.width:g}"

    def variant(self, architecture: str | None = None, width: float | None = None) -> "ModelSpec":
        """Return the spec of another architecture or width, for the same data."""
        changes = {"architecture": architecture or self.architecture, "width": width or self.width}
        return self.model_copy(update=changes)

    def with_inputs(self, inputs: InputSpec) -> "ModelSpec":
        """Return the spec of the same model for other inputs."""
        return self.model_copy(update={"inputs": inputs})


def task_of(spec: ModelSpec) -> "Task":
    """Return the task of a model."""
    return make_task(spec.task, spec.classes, spec.units)


def is_factory(architecture: str) -> bool:
    """Say whether a model's name is that of a user's own function or class."""
    return re.fullmatch(r"(?!timm:|torchvision:|hf:)\w+(\.\w+)*:\w+", architecture) is not None


def check_architecture(architecture: str, width: float = 1.0) -> None:
    """Raise InputError if no model has this name, or none of this width."""
    all_settings = [modality.settings for modality in modalities()]
    if not (modalities_taking(architecture) or is_factory(architecture)):
        built_in = [name for settings in all_settings for name in settings.built_in]
        raise InputError(
            f"model.name = '{architecture}' is not known. {suggest(architecture, built_in)} "
            "Other models are named 'timm:NAME', 'torchvision:NAME', 'hf:OWNER/NAME' or "
            "'package.module:factory'."
        )
    sliceable = [name for settings in all_settings for name in settings.sliceable]
    if width < 1 and architecture not in sliceable:
        raise InputError(
            f"model.widths: '{architecture}' has no sub-models. These have: {', '.join(sliceable)}."
        )


def has_batch_norm(architecture: str) -> bool:
    """Say whether this is a built-in model with BatchNorm layers."""
    return any(architecture in modality.settings.batch_normed for modality in modalities())


def is_fitted_from_sums(model: Model) -> bool:
    """Say whether the backbone is one that is fitted before round 1."""
    fitted = {name for modality in modalities() for name in modality.settings.fitted_from_sums}
    if fitted.isdisjoint(model.names):
        return False
    if len(set(model.names)) > 1:
        raise InputError(f"model.name: '{min(fitted & set(model.names))}' must stand alone.")
    return not model.pretrained


def fitting_step(experiment: Experiment) -> str | None:
    """Return the name of the step that fits the backbone before round 1, if one does."""
    if not is_fitted_from_sums(experiment.model):
        return None
    name = experiment.model.names[0]
    settings = next(each.settings for each in modalities() if each.settings.takes(name))
    if experiment.privacy.epsilon and name in settings.work_unfitted:
        return None
    return settings.fitted_from_sums[name]


def wants_stages(experiment: Experiment) -> bool:
    """Say whether a closed-form head reads the backbone's earlier stages, if it has any."""
    model = experiment.model
    if model.features != "auto":
        return model.features == "stages"
    if experiment.privacy.epsilon or not model.is_uniform:  # noise grows with the features
        return False
    settings = modality_named(experiment.data.kind).settings
    return settings.takes(model.names[0]) and settings.suits_stages(model.names[0])


def check_norm(model: Model) -> None:
    """Raise InputError if `model.norm` does not go with the models' names and widths."""
    if model.norm == "batch":
        return
    if min(model.widths) < 1:
        raise InputError(
            'model.norm = "group" takes no model.widths, since a slice would regroup the channels.'
        )
    for name in model.names:
        if not has_batch_norm(name):
            raise InputError(
                'model.norm = "group" replaces the BatchNorm of a built-in model, and '
                f"'{name}' is not a built-in model with BatchNorm."
            )


def choose_spec(
    experiment: Experiment,
    classes: Sequence[str],
    kind: Kind,
    forms: Mapping[str, InputReport],
    task: str = DEFAULT_TASK,
) -> ModelSpec:
    """Return the experiment's first model, for sources or sites whose inputs have these forms."""
    return ModelSpec(
        architecture=experiment.model.names[0],
        inputs=modality_named(kind).choose_spec(experiment, forms),
        task=task,
        classes=tuple(classes),
        norm=experiment.model.norm,
    )


def networks_of(spec: ModelSpec) -> "Networks":
    """Return what builds, starts and exports models for these inputs."""
    return spec.modality.networks(spec.inputs)
