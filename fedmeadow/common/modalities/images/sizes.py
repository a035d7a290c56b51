"""The sizes of image that each architecture takes."""

from fedmeadow.common.config.settings import Model
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.settings import library_of

# For each built-in one: the smallest image it can take, and the largest it is given by default.
SIZES = {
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
_OF_OTHERS = (1, 224)
_PRETRAINED_SIZE = 64  # an ImageNet network leaves a smaller image a single position


def check_size(architecture: str, size: int) -> None:
    """Raise InputError if the architecture cannot take images of this size. 0 is no size yet."""
    smallest, _ = SIZES.get(architecture, _OF_OTHERS)
    if 0 < size < smallest:
        raise InputError(f"data.image-size = {size}: '{architecture}' needs at least {smallest}.")


def usual_size(model: Model, native_size: int) -> int:
    """Return the size at which these models read images that are stored at `native_size`."""
    size = 32 if native_size < 28 else native_size
    if model.pretrained and library_of(model.names[0]):
        size = max(size, _PRETRAINED_SIZE)
    largest = min(SIZES.get(name, _OF_OTHERS)[1] for name in model.names)
    return min(size, largest)
