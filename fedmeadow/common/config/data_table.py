"""The table `[data]`: where the examples are, and how they are read."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from fedmeadow.common.config.table import Table

Augmentation = Literal[
    "none", "crop", "crop-flip", "crop-flip-rotate", "autoaugment", "turn", "colour", "turn-colour"
]
Resize = Literal["stretch", "pad", "crop"]
LARGEST_IMAGE_SIZE = 1024
DATASET = "dataset:"  # in front of the name of a user's own factory
COLUMN_KEYS = ("path_column", "label_column", "site_column", "group_column", "split_column")


class Data(Table):
    source: str | list[str] = "digits"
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
    task: Literal["auto", "single-label", "multi-label"] = "auto"
    label_separator: str = ""
    uncertain: Literal["refuse", "absent", "present"] = "refuse"
    rename: dict[str, str] = Field(default_factory=dict)
    strict: bool = True
    drop_duplicates: bool = False
    resize: Resize = "stretch"
    window: Literal["auto", "full", "image"] | list[float] = "auto"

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


def _pairs(table: dict[object, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Dotted keys take a class such as "1.5" for two tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _pairs(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
