"""All that is needed to rebuild a model and feed it, apart from its weights."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from fedmeadow.common.config.data_table import HUB, Data, Kind
from fedmeadow.common.config.settings import Experiment, Model, Norm
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.inputs.columns import Column
from fedmeadow.common.inputs.rendering import PLAIN, Rendering
from fedmeadow.common.tasks.registry import DEFAULT_TASK, TASKS, make_task

if TYPE_CHECKING:
    from fedmeadow.common.tasks.base import Task

# For each architecture: the smallest image it can take, and the largest it is given by default.
IMAGE_SIZES = {
    "cnn": (16, 64),
    "convnet": (8, 64),
    "vgg11": (32, 64),
    "resnet8": (8, 224),
    "resnet10": (8, 224),
    "resnet18": (8, 224),
    "resnet34": (8, 224),
    "resnet50": (8, 224),
    "mobilenetv2": (8, 224),
}
_FACTORY_SIZES = (1, 224)
_PRETRAINED_SIZE = 64  # an ImageNet network leaves a smaller image a single position
READ_AS_GREY = "Colour images are read as grey, since the model takes one channel."
SLICEABLE = (
    *("cnn", "convnet", "vgg11", "resnet8", "resnet10", "resnet18", "resnet34", "resnet50"),
    "mlp",
)
TABLE_MODELS = ("linear", "mlp")
Pooling = Literal["mean", "first", "last"]
_POOLED = {
    "mean": "the mean over its tokens",
    "first": "those of its first token",
    "last": "those of its last token",
}


class TextEncoder(BaseModel, frozen=True):
    """A transformer's shape. Its weights and its tokenizer are among the model's arrays."""

    config: str  # JSON, as transformers writes it
    tokenizer_bytes: int = Field(gt=0, le=1 << 27)
    max_tokens: int = Field(ge=3)
    pooling: Pooling = "mean"
    lora_rank: int = Field(0, ge=0)
    prompt: str = ""  # it goes before every text
    lower_case: bool = False  # whatever the tokenizer itself does

    def in_words(self) -> str:
        """Say how a text is read and pooled, for the account of a run."""
        reading = f"The encoder reads up to {self.max_tokens} tokens of a text"
        if self.lower_case:
            reading += ", in lower case"
        if self.prompt:
            reading += f", after the prompt {self.prompt!r}"
        return f"{reading}. A text's features are {_POOLED[self.pooling]}."


class ModelSpec(BaseModel, frozen=True):
    architecture: str
    classes: tuple[str, ...]
    channels: int
    image_size: int
    # Pixels become (pixel / 255 - mean) / std, so [-1, 1] by default.
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    width: float = Field(1.0, gt=0, le=1)  # the share of each hidden layer's channels
    norm: Norm = "batch"
    rendering: Rendering = PLAIN
    task: str = DEFAULT_TASK
    units: tuple[float, float] = (0.0, 1.0)  # the centre and the scale of the head's outputs
    kind: Kind = "images"  # for any other, the image's shape and scale above mean nothing
    columns: tuple[Column, ...] = ()  # of a table, once the clients have agreed on them
    missing: tuple[str, ...] = ()  # `data.missing`, which holds for any later rows too
    encoder: TextEncoder | None = None  # of texts, once the server has looked it up

    @model_validator(mode="before")
    @classmethod
    def _name_its_task(cls, stored: Any) -> Any:
        """Releases up to 0.3 stored only whether a model has several labels."""
        is_earlier = isinstance(stored, dict) and stored.get("multi_label")
        return stored | {"task": "multi-label"} if is_earlier else stored

    @field_validator("task")
    @classmethod
    def _is_known(cls, task: str) -> str:
        if task not in TASKS:
            raise ValueError(f"the task '{task}' is not known")
        return task

    @property
    def multi_label(self) -> bool:
        return self.task == "multi-label"

    @property
    def table_inputs(self) -> int:
        return sum(column.inputs for column in self.columns)

    @property
    def cells(self) -> tuple[str, ...]:
        """What its task counts examples by."""
        return task_of(self).cells

    @property
    def label(self) -> str:
        return f"{self.architecture}@{self.width!r}"

    @property
    def title(self) -> str:
        return f"{self.architecture} at width {self.width:g}"

    def reading(self, data: Data) -> Data:
        """`data`, with what stood for a missing value in training."""
        return data.changed(missing=[*self.missing, *data.missing])

    def variant(self, architecture: str | None = None, width: float | None = None) -> "ModelSpec":
        changes = {"architecture": architecture or self.architecture, "width": width or self.width}
        return self.model_copy(update=changes)


def task_of(spec: ModelSpec) -> "Task":
    """Return the task of a model."""
    return make_task(spec.task, spec.classes, spec.units)


def is_factory(architecture: str) -> bool:
    return re.fullmatch(r"(?!timm:|torchvision:|hf:)\w+(\.\w+)*:\w+", architecture) is not None


def library_of(architecture: str) -> str | None:
    """Plain names only: timm would fetch one with a prefix of its own."""
    found = re.fullmatch(r"(timm|torchvision):\w[\w.-]*", architecture)
    return found and found[1]


def kind_taken_by(architecture: str) -> Kind | None:
    """None for a user's own model, and for a name that is not known."""
    if architecture in IMAGE_SIZES or library_of(architecture):
        return "images"
    if architecture in TABLE_MODELS:
        return "table"
    return "text" if architecture.startswith(HUB) and architecture != HUB else None


def check_architecture(architecture: str, image_size: int, width: float = 1.0) -> None:
    if not (kind_taken_by(architecture) or is_factory(architecture)):
        raise InputError(
            f"model.name = '{architecture}' is not known. "
            f"{suggest(architecture, [*IMAGE_SIZES, *TABLE_MODELS])} "
            "Other models are named 'timm:NAME', 'torchvision:NAME', 'hf:OWNER/NAME' or "
            "'package.module:factory'."
        )
    if width < 1 and architecture not in SLICEABLE:
        raise InputError(
            f"model.widths: '{architecture}' has no sub-models. These have: {', '.join(SLICEABLE)}."
        )
    smallest, _ = IMAGE_SIZES.get(architecture, _FACTORY_SIZES)
    if 0 < image_size < smallest:
        raise InputError(
            f"data.image-size = {image_size}: '{architecture}' needs at least {smallest}."
        )


def check_norm(model: Model) -> None:
    if model.norm == "batch":
        return
    if min(model.widths) < 1:
        raise InputError(
            'model.norm = "group" takes no model.widths, since a slice would regroup the channels.'
        )
    for name in model.names:
        if name == "cnn" or name not in IMAGE_SIZES:
            raise InputError(
                'model.norm = "group" replaces the BatchNorm of a built-in model, and '
                f"'{name}' is not a built-in model with BatchNorm."
            )


def choose_spec(
    experiment: Experiment,
    classes: Sequence[str],
    channels: int,
    native_size: int,
    whites: Mapping[str, int] | None = None,
    multi_label: bool = False,
    kind: Kind = "images",
) -> ModelSpec:
    """The experiment's first model, for data of this kind. A given mean fixes the channels."""
    model = experiment.model
    if kind != "images":
        return ModelSpec(
            architecture=model.names[0],
            classes=tuple(classes),
            channels=1,
            image_size=0,
            task="multi-label" if multi_label else DEFAULT_TASK,
            kind=kind,
            missing=tuple(experiment.data.missing),
        )
    if any(library_of(name) == "torchvision" for name in model.names):
        channels = 3
    published = bool(model.pretrained and library_of(model.names[0]))
    largest = min(IMAGE_SIZES.get(name, _FACTORY_SIZES)[1] for name in model.names)
    size = max(32 if native_size < 28 else native_size, _PRETRAINED_SIZE * published)
    return ModelSpec(
        architecture=model.names[0],
        classes=tuple(classes),
        channels=len(model.mean) or channels,
        image_size=experiment.data.image_size or min(size, largest),
        mean=tuple(model.mean or [0.5]),
        std=tuple(model.std or [0.5]),
        norm=model.norm,
        rendering=Rendering.chosen(experiment.data, whites or {}),
        task="multi-label" if multi_label else DEFAULT_TASK,
    )
