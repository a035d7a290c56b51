"""The table `[data]`: where the examples are, and how they are read."""

from typing import Literal

from pydantic import Field, field_validator

from fedmeadow.common.config.table import Table

Augmentation = Literal["none", "crop", "crop-flip", "crop-flip-rotate", "autoaugment"]
LARGEST_IMAGE_SIZE = 1024


class Data(Table):
    source: str | list[str] = "digits"
    limit: int = Field(0, ge=0)
    validation: float = Field(0.0, ge=0, lt=1)
    image_size: int = Field(0, ge=0, le=LARGEST_IMAGE_SIZE)
    classes: list[str] = Field(default_factory=list)
    augment: Augmentation = "none"

    @field_validator("source", mode="before")
    @classmethod
    def _names_each_once(cls, source: object) -> object:
        names = source if isinstance(source, list) else [source]
        if not (names and all(isinstance(name, str) and name for name in names)):
            raise ValueError("it must be a name or a path, or a list of them")
        if len(set(names)) < len(names):
            raise ValueError("it lists a source twice")
        return source

    @property
    def sources(self) -> list[str]:
        return self.source if isinstance(self.source, list) else [self.source]
