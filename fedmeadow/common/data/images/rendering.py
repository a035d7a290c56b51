"""How an image of any depth and shape becomes a square of bytes. A model's spec stores it."""

from collections.abc import Mapping
from functools import partial
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data, Interpolation, Resize
from fedmeadow.common.errors import InputError

WHITES = (255, 1023, 4095, 16383, 65535)  # of 8, 10, 12, 14 and 16 bits


class Rendering(BaseModel, frozen=True):
    """How an image of any depth and shape becomes a square of bytes."""

    resize: Resize = "stretch"
    white: int = Field(WHITES[-1], ge=1)  # in a 16-bit file, unless there is a window
    window: tuple[float, float] | Literal["image"] | None = None
    dicom_rules: Literal[1, 2] = 2
    crop_share: float = Field(1.0, gt=0, le=1)
    interpolation: Interpolation = "bilinear"

    @classmethod
    def chosen(cls, data: Data, whites: Mapping[str, int]) -> Self:
        """`whites` has each source's or site's own, or 0 if it holds no 16-bit files."""
        make = partial(
            cls,
            resize=data.resize,
            dicom_rules=data.dicom_rules,
            crop_share=data.crop_share,
            interpolation=data.interpolation,
        )
        if isinstance(data.window, list):
            return make(window=(data.window[0], data.window[1]))
        if data.window == "image":
            return make(window="image")
        deep = sorted((white, holder) for holder, white in whites.items() if white)
        if data.window == "full" or not deep:
            return make()
        (low, dimmest) = deep[0]
        (high, brightest) = deep[-1]
        if high >= 16 * low:
            raise InputError(
                f"The 16-bit files of {dimmest} use {low.bit_length()} bits, and those of "
                f"{brightest} {high.bit_length()}. On one scale the first would be nearly black. "
                'Set data.window = "image", which scales each image by its own range.'
            )
        return make(white=high)

    def to_bytes(self, values: Array) -> Array:
        if self.window == "image":
            return scaled(values, float(values.min()), float(values.max()))
        return scaled(values, *(self.window or (0, self.white)))


PLAIN = Rendering()


def scaled(values: Array, low: float, high: float) -> Array:
    """`low` and all below become 0, and `high` and all above 255."""
    steps = (values.astype(np.float64) - low) / ((high - low) / 255 or 1)
    pixels: Array = np.rint(steps.clip(0, 255)).astype(np.uint8)
    return pixels
