"""Running a user's own transforms: under a seed, and back to the bytes that a model takes.

A transform may lie anywhere inside a Dataset or a function. torchvision's are modules, so hooks
on all modules see each step as it runs.
"""

import io
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.listing import Normalisation, RawImage, Transformed
from fedmeadow.common.errors import InputError, users_code
from fedmeadow.common.handed import own_callable

_MOST_OVERSHOOT = 0.25  # of the pixels, which noise after a Normalize may push out of range
NOT_SEEDED = (
    "gives other images each time, even under one seed, so a run could not be repeated. Let it "
    "draw from the global generator of PyTorch, NumPy or Python, and not from one of its own."
)


class Steps:
    """What the steps of a transform have done while they were watched.

    Attributes:
        normalisation: That of the last `Normalize`, on the scale from 0 to 1.
    """

    def __init__(self, skips_random: bool) -> None:
        self.normalisation: Normalisation | None = None
        self._skips_random = skips_random
        self._thread = threading.get_ident()
        self._states: list[Any] = []

    def before(self, _step: Any, _inputs: tuple[Any, ...]) -> None:
        """Note the state of PyTorch's generator as a step begins."""
        import torch

        if self._skips_random and threading.get_ident() == self._thread:
            self._states.append(torch.get_rng_state())

    def after(self, step: Any, inputs: tuple[Any, ...], _output: Any) -> Any:
        """Note a `Normalize`, and return a random step's input in place of its output."""
        import torch

        if threading.get_ident() != self._thread:
            return None
        if type(step).__name__ == "Normalize" and hasattr(step, "mean"):
            self.normalisation = _on_unit_scale(step.mean, step.std)
        if not self._skips_random:
            return None
        state = self._states.pop()
        if not inputs or torch.equal(state, torch.get_rng_state()):
            return None
        torch.set_rng_state(state)  # so that the Compose around it does not count as random
        return inputs[0] if len(inputs) == 1 else inputs


@contextmanager
def watched(seed: int, skips_random: bool = False) -> Iterator[Steps]:
    """Run transforms with these random numbers, or without the steps that would draw any."""
    from torch.nn.modules import module  # a source of files needs no PyTorch

    from fedmeadow.common.device import same_draws

    steps = Steps(skips_random)
    with (
        same_draws(seed=seed),
        module.register_module_forward_pre_hook(steps.before),
        module.register_module_forward_hook(steps.after),
    ):
        yield steps


def global_draws() -> object:
    """Return a value that changes with any draw from a global generator."""
    import torch

    of_numpy: Any = np.random.get_state()
    _, words, place, *_ = of_numpy
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), bytes(words), place


class OwnTransform:
    """The callable that `data.augment` names. It gets an image at its original size, in RGB.

    Args:
        name: Its name, as `package.module:name`.
        origin: Where the image `sample` came from.
        sample: An image to try it on.

    Attributes:
        transformed: What it made of that image.
    """

    def __init__(self, name: str, origin: str, sample: Image.Image) -> None:
        self._title = f"data.augment = '{name}'"
        self._transform = own_callable("data.augment", name)
        self._takes_tensors = False
        try:
            pixels, steps = self._run(origin, sample, 0)
        except InputError as error:
            # Many of torchvision's recipes begin with a tensor of bytes, as `decode_image` gives.
            self._takes_tensors = True
            try:
                pixels, steps = self._run(origin, sample, 0)
            except InputError:
                raise error from None
        again, _ = self._run(origin, sample, 0)
        if not np.array_equal(pixels, again):
            raise InputError(f"{self._title} {NOT_SEEDED}")
        resizes = pixels.shape[:2] != (sample.height, sample.width)
        self.transformed = Transformed(max(pixels.shape[:2]) if resizes else 0, steps.normalisation)

    def __call__(self, origin: str, image: Image.Image, seed: int) -> RawImage:
        """Return the image as the transform changes it under this seed."""
        return origin, self._run(origin, image, seed)[0]

    def _run(self, origin: str, image: Image.Image, seed: int) -> tuple[Array, Steps]:
        import torch

        given: Any = image.convert("RGB")
        if self._takes_tensors:
            given = torch.from_numpy(np.array(given)).permute(2, 0, 1)
        with users_code(f"{self._title}, given {origin},"), watched(seed) as steps:
            made = self._transform(given)
        if isinstance(made, Image.Image):
            made = np.asarray(made.convert("RGB"))
        if not isinstance(made, torch.Tensor | np.ndarray):
            raise InputError(f"{self._title} must return one image, and not {type(made).__name__}.")
        return np.asarray(as_raw(f"What {self._title} returns", made, steps.normalisation)), steps


def as_raw(origin: str, image: Any, normalisation: Normalisation | None) -> Path | bytes | Array:
    """Return a path, a file's bytes, a PIL image, an array or a tensor as a `RawImage` has it.

    A `normalisation` that it has had is undone, since the model applies that itself.
    """
    if isinstance(image, str | Path):
        return Path(image)
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        if image.mode in ("L", "RGB") and not image.getexif() and not image.has_transparency_data:
            return np.asarray(image)
        kind = "TIFF" if image.mode in ("CMYK", "F", "I") else "PNG"
        file = io.BytesIO()
        image.save(file, kind, exif=image.getexif())
        return file.getvalue()
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        raise InputError(
            f"{origin}: the shape {pixels.shape} is not of one image with 1 or 3 channels."
        )
    if normalisation:
        mean, std = np.array(normalisation, np.float32)
        pixels = np.atleast_3d(pixels) * std + mean
        if np.mean(abs(pixels - 0.5) > 0.51) < _MOST_OVERSHOOT:
            pixels = pixels.clip(0, 1)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not 0 <= pixels.min() <= pixels.max() <= white * 1.001:  # resizing may overshoot by a hair
        raise InputError(
            f"{origin}: its pixels run from {pixels.min():g} to {pixels.max():g}. Give bytes, or "
            "floats from 0 to 1. To standardise them, use torchvision's Normalize, or leave that "
            "to model.mean and model.std."
        )
    scaled: Array = np.rint(pixels * (255 / white)).astype(np.uint8)
    return scaled


def _on_unit_scale(mean: Any, std: Any) -> Normalisation:
    """Return one number a channel of each. Some recipes normalise pixels from 0 to 255."""
    means, deviations = np.broadcast_arrays(np.ravel(mean), np.ravel(std))
    white = 255 if deviations.max() > 2 else 1
    return tuple((means / white).tolist()), tuple((deviations / white).tolist())
