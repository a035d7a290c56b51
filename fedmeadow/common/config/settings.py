"""The experiment: every setting, its default and its range."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.floor import Secure
from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.config.sources import HUB
from fedmeadow.common.config.table import Table
from fedmeadow.common.errors import InputError, suggest

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Norm = Literal["batch", "group"]
MOST_CLIENTS = 1_000_000
GENERATOR = "generator"
AUTO = "auto"
# The two methods that settings name: training as it is, and the head of `model.head`.
PLAIN = "fedavg"
CLOSED_FORM = "lda"
ADAMW_LR = 1e-3
Width = Annotated[float, Field(gt=0, le=1)]


class Partition(Table):
    scheme: Literal[
        "iid", "dirichlet", "equal-dirichlet", "shards", "domains", "column", "flower"
    ] = "dirichlet"
    clients: int = Field(10, ge=1, le=MOST_CLIENTS)
    alpha: float = Field(0.1, ge=1e-6, le=1e9)
    shards: int = Field(2, ge=1)
    imbalance: float = Field(1.0, ge=1)
    min_samples: int = Field(1, ge=0)
    partitioner: str = ""
    leave_out: str = ""

    @model_validator(mode="after")
    def _names_a_partitioner(self) -> Self:
        if (self.scheme == "flower") != bool(self.partitioner):
            raise ValueError('scheme = "flower" and a partitioner go together')
        if self.leave_out and self.scheme != "column":
            raise ValueError('leave-out names a site, so it needs scheme = "column"')
        return self


class Model(Table):
    name: str | list[str] = "cnn"
    pretrained: bool | str = False
    norm: Norm = "batch"
    tune: Literal["all", "head", "lora"] = "all"
    lora_rank: int = Field(4, ge=1, le=256)
    max_tokens: int = Field(0, ge=0)  # 0 leaves it to the encoder
    pooling: Literal["auto", "mean", "first", "last", "first-or-mean"] = "auto"
    prompt: str = ""
    head: Literal["random", "lda"] = "random"
    head_secure: Secure = "auto"
    head_min_count: int = Field(0, ge=0)
    mean: list[float] = Field(default_factory=list)
    std: list[Annotated[float, Field(gt=0)]] = Field(default_factory=list)
    widths: list[Width] = Field(default_factory=lambda: [1.0], min_length=1)
    limits: list[Width] = Field(default_factory=lambda: [1.0], min_length=1)

    @field_validator("name", mode="before")
    @classmethod
    def _is_text(cls, name: object) -> object:
        names = name if isinstance(name, list) else [name]
        if not (names and all(isinstance(one, str) for one in names)):
            raise ValueError("it must be a name, or a list of them")
        return name

    @field_validator("max_tokens")
    @classmethod
    def _leaves_room_for_a_word(cls, tokens: int) -> int:
        if 0 < tokens < 3:
            raise ValueError("it must be at least 3, or 0 for the encoder's own length")
        return tokens

    @field_validator("pretrained", mode="before")
    @classmethod
    def _names_weights(cls, pretrained: object) -> object:
        if not isinstance(pretrained, bool | str) or pretrained == "":
            raise ValueError("it must be true, false, a safetensors file or a run folder")
        return pretrained

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(self.mean) != len(self.std) or len(self.mean) not in (0, 1, 3):
            raise ValueError("mean and std need one number a channel each: one, or three")
        if self.pretrained and len(set(self.names)) > 1:
            raise ValueError("pre-trained weights fit one architecture, and name lists several")
        return self

    @property
    def names(self) -> list[str]:
        return self.name if isinstance(self.name, list) else [self.name]

    @property
    def is_pretrained(self) -> bool:
        """A text encoder always is."""
        return bool(self.pretrained) or self.names[0].startswith(HUB)

    @property
    def is_uniform(self) -> bool:
        """Whether every client trains one and the same whole model."""
        return len(set(self.names)) == 1 and set(self.widths) == {1.0}


class Train(Table):
    fraction: float = Field(1.0, gt=0, le=1)
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(50, ge=1)
    optimiser: Literal["sgd", "adamw"] = "sgd"
    lr: float = Field(0.02, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    clip: float = Field(0.0, ge=0)
    max_update_norm: float = Field(0.0, ge=0)
    freeze_norm: bool = False
    schedule: Literal["constant", "cosine", "exponential", "step"] = "constant"
    decay: float = Field(0.99, gt=0, le=1)
    milestones: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list)
    precision: Precision = "auto"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    cuda_graphs: bool | Literal["auto"] = False
    winograd: bool = False
    batch_clients: int = Field(1, ge=1, le=64)
    threads: int = Field(1, ge=1, le=1024)

    @model_validator(mode="before")
    @classmethod
    def _rate_follows_optimiser(cls, values: object) -> object:
        if isinstance(values, dict) and values.get("optimiser") == "adamw":
            return {"lr": ADAMW_LR, **values}
        return values


class Evaluate(Table):
    every: int = Field(1, ge=0)
    last: int = Field(1, ge=1)
    positive: str = ""
    calibrate: bool = False
    sensitivity: float = Field(0.0, ge=0, le=1)
    select: str = "last"
    sealed: bool | Literal["always"] = False
    alone: bool = False

    @field_validator("positive", mode="before")
    @classmethod
    def _may_be_a_number(cls, name: object) -> object:
        return str(name) if type(name) is int else name

    @property
    def selects(self) -> bool:
        return self.select != "last"

    @property
    def uses_validation(self) -> list[str]:
        """The keys that are set, and that need validation examples."""
        asked = {
            "calibrate": self.calibrate,
            "sensitivity": self.sensitivity,
            "select": self.selects,
        }
        return [key for key, value in asked.items() if value]

    def is_due(self, number: int, rounds: int) -> bool:
        return number > rounds - self.last or (self.every > 0 and number % self.every == 0)


class Distill(Table):
    proxy: str = ""
    samples: int = Field(1280, ge=2)
    batch_size: int = Field(32, ge=2)
    epochs: int = Field(1, ge=0)
    optimiser: Literal["sgd", "adam"] = "sgd"
    lr: float = Field(0.01, gt=0)
    widths: Literal["widest", "all"] = "all"
    shift: int = Field(1, ge=0, le=4)
    clip: float = Field(3.0, ge=0)
    generator_steps: int = Field(10, ge=1)


class Faults(Table):
    deadline: float = Field(0.0, ge=0, le=30 * 86400)
    quorum: float = Field(0.5, ge=0, le=1)
    grace: float = Field(60.0, ge=0)
    wait: float = Field(600.0, ge=0)
    allow_missing: bool = False

    @property
    def site_deadline(self) -> float:
        return self.deadline or 3600.0


class Log(Table):
    tensorboard: bool = False
    mlflow: bool = False


class Personal(Table):
    mask: bool | Literal["auto"] = "auto"

    def masks(self, is_site: bool) -> bool:
        """Whether a personal model never predicts the classes that its client lacks.

        A dealt client is tested on its own classes alone, but any patient may come to a site.
        """
        return not is_site if self.mask == "auto" else self.mask


class Auto(Table):
    open: list[Literal["train.lr", "train.momentum"]] = Field(default_factory=list)


class Experiment(Table):
    format: Literal[1, 2, 3] = 3
    method: str = "fedavg+ccvr"
    rounds: int = Field(15, ge=0)
    seed: int = Field(0, ge=0)
    data: Data = Data()
    partition: Partition = Partition()
    model: Model = Model()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    personal: Personal = Personal()
    distill: Distill = Distill()
    privacy: Privacy = Privacy()
    faults: Faults = Faults()
    log: Log = Log()
    auto: Auto = Auto()
    # Each method's own table, by its name. In a file they stand beside the tables above.
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)

    def settled(self, image_size: int, precision: Precision) -> Self:
        """With the two choices made that depend on the data and the hardware."""
        data = self.data.changed(image_size=image_size)
        train = self.train.changed(precision=precision)
        return self.changed(data=data, train=train)

    def to_tables(self) -> dict[str, Any]:
        return self.model_dump(exclude={"options"}) | self.options

    def to_flat(self) -> dict[str, Any]:
        return flatten(self.to_tables())


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


T = TypeVar("T", bound=Table)


def validate(table: type[T], values: object, prefix: str = "") -> T:
    """Check `values` against `table`; every fault is named by its dotted key."""
    try:
        return table.model_validate(values, by_name=False)
    except ValidationError as error:
        keys = flatten(table().model_dump(), prefix)
        faults = [_describe(fault, prefix, list(keys)) for fault in error.errors()]
        raise InputError("\n".join(dict.fromkeys(faults))) from None


def unknown_key(key: str, known: list[str]) -> str:
    misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    return f"Unknown key '{key}'. " + (
        f"Did you mean '{misplaced[0]}'?" if misplaced else suggest(key, known)
    )


def _describe(fault: ErrorDetails, prefix: str, known: list[str]) -> str:
    key = (prefix + ".".join(part for part in fault["loc"] if isinstance(part, str))).rstrip(".")
    value = fault["input"]
    if fault["type"] == "extra_forbidden":
        return unknown_key(key, known) if known else f"Unknown key '{key}'. Its table has none."
    if fault["type"] == "model_type":
        return f"'{key}' is a table, not a value. Set one of its keys, as in {key}.KEY=VALUE."
    if fault["type"] == "literal_error" and isinstance(value, str):
        choices = fault["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key} = {value!r} is not known. {suggest(value, choices)}"
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if fault["type"] == "value_error" and isinstance(value, dict):
        return f"[{key}]: {reason}."
    return f"{key} = {value!r}: {reason}."
