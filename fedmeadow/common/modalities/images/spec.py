"""The shape and the scale of a model's images, and what a site says of its own."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import Field, FiniteFloat

from fedmeadow.common.config.settings import Model
from fedmeadow.common.data.images.rendering import PLAIN, Rendering
from fedmeadow.common.data.listing import Transformed
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.published.hub import is_hub_model
from fedmeadow.common.modalities.settings import library_of
from fedmeadow.common.modalities.spec import InputReport, InputSpec
from fedmeadow.common.notices import Notices

# For each built-in one: the smallest image it can take, and the largest it is given by default.
SIZES = {
    "cnn": (16, 64),
    "convnet": (8, 64),
    "patchnet": (8, 32),
    "vgg11": (32, 64),
    "resnet8": (8, 224),
    "resnet10": (8, 224),
    "resnet18": (8, 224),
    "resnet34": (8, 224),
    "resnet50": (8, 224),
    "mobilenetv2": (8, 224),
}
_OF_OTHERS = (1, 224)
_PRETRAINED_SIZE = 64  # an ImageNet network leaves a smaller image a single position
_LAST_WITH_FIRST_DICOM_RULES = 3  # of the model file's formats


class ImageReport(InputReport, frozen=True):
    """The form of a source's or a site's images."""

    kind = "images"

    native_size: int = Field(ge=1)  # the median of their longer sides
    channels: int = Field(ge=1, le=3)
    # The white of the fewest bits that hold the values of its 16-bit files, if it has any.
    white: int = Field(0, ge=0, le=65535)
    # What a Normalize among the user's own transforms has, if there is one.
    mean: tuple[FiniteFloat, ...] = Field((), max_length=3)
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = Field((), max_length=3)

    def as_transformed(self, transformed: Transformed) -> Self:
        """Return the form of these images once the user's own transforms have run."""
        mean, std = transformed.normalisation or (self.mean, self.std)
        size = transformed.size or self.native_size
        return self.model_copy(update={"native_size": size, "mean": mean, "std": std})


class ImageSpec(InputSpec, frozen=True):
    """Images become squares of bytes as `rendering` says, and then (pixel / 255 - mean) / std."""

    kind = "images"

    channels: int = Field(ge=1)
    image_size: int = Field(ge=1)
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    rendering: Rendering = PLAIN
    hub_config: str = ""  # the architecture of a model of Hugging Face, as JSON
    lora_rank: int = Field(0, ge=0, le=256)

    def as_report(self) -> ImageReport:
        return ImageReport(native_size=self.image_size, channels=self.channels)

    def data_keys(self) -> dict[str, Any]:
        window = self.rendering.window
        return {
            "resize": self.rendering.resize,
            "crop-share": self.rendering.crop_share,
            "interpolation": self.rendering.interpolation,
            "window": list(window) if isinstance(window, tuple) else window or "auto",
        }

    def upgraded(self, file_format: int) -> Self:
        if file_format > _LAST_WITH_FIRST_DICOM_RULES:
            return self
        rendering = self.rendering.model_copy(update={"dicom_rules": 1})
        return self.model_copy(update={"rendering": rendering})

    def note_losses(self, reports: Iterable[ImageReport], notices: Notices) -> None:
        for report in reports:
            if report.channels > self.channels:
                notices.note("Colour images are read as grey, since the model takes one channel.")
            if report.mean and (report.mean, report.std) != (self.mean, self.std):
                notices.note(
                    f"Your transform's Normalize gives way to the model's own: the mean "
                    f"{list(self.mean)} and the deviation {list(self.std)}. To change those, set "
                    "model.mean and model.std."
                )


def check_size(architecture: str, size: int) -> None:
    """Raise InputError if the architecture cannot take images of this size. 0 is no size yet."""
    smallest, _ = SIZES.get(architecture, _OF_OTHERS)
    if 0 < size < smallest:
        raise InputError(f"data.image-size = {size}: '{architecture}' needs at least {smallest}.")


def usual_size(model: Model, native_size: int) -> int:
    """Return the size at which these models read images that are stored at `native_size`."""
    size = 32 if native_size < 28 else native_size
    if model.pretrained and (library_of(model.names[0]) or is_hub_model(model.names[0])):
        size = max(size, _PRETRAINED_SIZE)
    largest = min(SIZES.get(name, _OF_OTHERS)[1] for name in model.names)
    return min(size, largest)
