"""The table `[data]`: where the examples are, and how they are read."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fedmeadow.common.config.table import Table

Augmentation = Literal[
    "none", "crop", "crop-flip", "crop-flip-rotate", "autoaugment", "turn", "colour", "turn-colour"
]
Resize = Literal["stretch", "pad", "crop"]
LARGEST_IMAGE_SIZE = 1024
DATASET = "dataset:"  # in front of the name of a user's own factory
COLUMN_KEYS = (
    *("path_column", "label_column", "site_column", "group_column", "split_column"),
    "text_column",
)
Kind = Literal["images", "table", "text"]
KINDS = {"images": "images", "table": "a table", "text": "texts"}  # in a sentence


class Declared(Table):
    """A column of a table as its user describes it, so that no client has to."""

    name: str = Field(min_length=1)
    range: list[float] = Field(default_factory=list)
    categories: list[str] = Field(default_factory=list)

    @field_validator("categories", mode="before")
    @classmethod
    def _may_be_numbers(cls, names: object) -> object:
        return _as_names(names)

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        is_range = len(self.range) == 2 and -1e30 < self.range[0] < self.range[1] < 1e30
        if not (not self.categories if is_range else self.categories and not self.range):
            raise ValueError(f"'{self.name}' needs either range = [low, high] or its categories")
        return self


class Data(Table):
    source: str | list[str] = "digits"
    kind: Literal["auto", "images", "table", "text"] = "auto"
    limit: int = Field(0, ge=0)
    validation: float = Field(0.0, ge=0, lt=1)
    image_size: int = Field(0, ge=0, le=LARGEST_IMAGE_SIZE)
    classes: list[str] = Field(default_factory=list)
    augment: Augmentation = "none"
    path_column: str = ""
    label_column: str | list[str] = ""  # a list has a column for each finding
    site_column: str = ""
    group_column: str = ""
    split_column: str = ""
    text_column: str = ""
    drop_columns: list[str] = Field(default_factory=list)
    category_columns: list[str] = Field(default_factory=list)
    number_columns: list[str] = Field(default_factory=list)
    missing: list[str] = Field(default_factory=list)
    decimal: Literal["auto", ".", ","] = "auto"
    columns: list[Declared] = Field(default_factory=list)
    task: Literal["auto", "single-label", "multi-label"] = "auto"
    label_separator: str = ""
    uncertain: Literal["refuse", "absent", "present"] = "refuse"
    rename: dict[str, str] = Field(default_factory=dict)
    strict: bool = True
    drop_duplicates: bool = False
    resize: Resize = "stretch"
    window: Literal["auto", "full", "image"] | list[float] = "auto"
    dicom_rules: Literal[1, 2] = 2

    @field_validator("source", mode="before")
    @classmethod
    def _names_each_once(cls, source: object) -> object:
        names = source if isinstance(source, list) else [source]
        if not (names and all(isinstance(name, str) and name for name in names)):
            raise ValueError("it must be a name or a path, or a list of them")
        if len(set(names)) < len(names):
            raise ValueError("it lists a source twice")
        return source

    @field_validator(*COLUMN_KEYS, mode="before")
    @classmethod
    def _names_columns(cls, heading: object, key: ValidationInfo) -> object:
        if not isinstance(heading, list):
            return str(heading) if type(heading) is int else heading
        if key.field_name != "label_column":
            raise ValueError("it must name one column")
        if len(set(map(str, heading))) < max(len(heading), 2):
            raise ValueError("a list must name two columns or more, each once")
        return list(map(str, heading))

    @field_validator("drop_columns", "category_columns", "number_columns", "missing", mode="before")
    @classmethod
    def _lists_names(cls, names: object) -> object:
        return _as_names(names)

    @field_validator("rename", mode="before")
    @classmethod
    def _maps_names(cls, rename: object) -> object:
        pairs = dict(_pairs(rename)) if isinstance(rename, dict) else None
        if pairs is None or not all(
            type(n) in (str, int) and str(n).strip() for n in pairs.values()
        ):
            raise ValueError('it must give each class a new name, as in { mel = "melanoma" }')
        return {old: str(new) for old, new in pairs.items()}

    @field_validator("window", mode="before")
    @classmethod
    def _is_a_range(cls, window: object) -> object:
        is_range = (
            isinstance(window, list)
            and len(window) == 2
            and all(type(end) in (int, float) for end in window)
            and window[0] < window[1]
        )
        if not is_range and window not in ("auto", "full", "image"):
            raise ValueError('it must be "auto", "full", "image", or [low, high]')
        return window

    @property
    def sources(self) -> list[str]:
        return self.source if isinstance(self.source, list) else [self.source]


def _as_names(names: object) -> list[object]:
    """One name may stand for a list of it, and a number for its digits."""
    listed = names if isinstance(names, list) else [names]
    return [str(name) if type(name) in (int, float) else name for name in listed]


def _pairs(table: dict[object, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Dotted keys take a class such as "1.5" for two tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _pairs(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
