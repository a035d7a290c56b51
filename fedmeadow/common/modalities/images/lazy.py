"""Images that are decoded from their source as they are needed, in threads beside the step."""

import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.images.decoding import decode_whole, fingerprint_of, squared
from fedmeadow.common.data.images.own_transforms import OwnTransform
from fedmeadow.common.data.listing import ImageAt, RawImage
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.cache import (
    CheckedImages,
    Receipt,
    checksum_of,
    read_record,
    write_record,
)
from fedmeadow.common.modalities.images.spec import ImageSpec
from fedmeadow.common.storage import replacing

_MOST_THREADS = 8


class LazyImages(CheckedImages):
    """A source's images, which were all checked once, and of which no decoded copy is kept.

    A user's code runs only in the caller's thread, since it draws from the global generators.

    Args:
        receipt: What the check found.
        names: Lists the examples as messages name them.
        image_at: Reads one image of the source.
        source_varies: Whether the source transforms its images at random.
        transform: That of `data.augment`, if it is the user's own.
    """

    is_lazy = True

    def __init__(
        self,
        receipt: Receipt,
        names: Callable[[], list[str]],
        image_at: ImageAt,
        source_varies: bool,
        transform: OwnTransform | None,
    ) -> None:
        super().__init__(receipt, names)
        self.varies = source_varies or transform is not None
        self._image_at = image_at
        self._source_varies = source_varies
        self._transform = transform

    def take(self, places: Array, spec: ImageSpec) -> Array:
        return self.begin(places, spec, None)()

    def begin(self, places: Array, spec: ImageSpec, seeds: Array | None) -> Callable[[], Array]:
        transform = None if seeds is None else self._transform
        are_varied = seeds is not None and self._source_varies
        seed_list = [None] * len(places) if seeds is None else seeds.tolist()
        raws = list(map(self._image_at, places.tolist(), seed_list))
        pixels = np.empty((len(places), spec.image_size, spec.image_size, spec.channels), np.uint8)

        def decode(number: int) -> Image.Image | None:
            """Fill in one image, or return it whole if it is yet to be transformed."""
            whole = decode_whole(raws[number], spec.channels, spec.rendering)
            if not are_varied and fingerprint_of(whole.values) != self.fingerprints[places[number]]:
                raise InputError(
                    f"{raws[number][0]} has changed since the run began. Restore it, or start a "
                    "new run."
                )
            if transform:
                return whole.image
            pixels[number] = _fitted(whole.image, spec, are_varied)
            return None

        decoded = _threads().map(decode, range(len(places)))

        def finish() -> Array:
            for number, image in enumerate(decoded):
                seed = seed_list[number]
                if transform and image and seed is not None:
                    # Another seed than the Dataset's, or two flips would undo each other.
                    raw = transform(raws[number][0], image, seed + 1)
                    changed = decode_whole(raw, spec.channels, spec.rendering).image
                    pixels[number] = _fitted(changed, spec, is_transformed=True)
            return pixels

        return finish


class _Contents(BaseModel, frozen=True):
    checksum: int
    origins: list[str]
    ends: list[int]  # of each image's bytes


class Originals:
    """A file of the cache with a source's images as they are stored there, to be read by place.

    It stands in for a source that can only be read in order, such as Parquet.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._contents = read_record(file.with_suffix(".json"), _Contents)
        if checksum_of(file) != self._contents.checksum:
            raise ValueError(f"{file} is damaged")

    def image_at(self, place: int, _seed: int | None) -> RawImage:
        """Return the image at a place."""
        ends = self._contents.ends
        start = ends[place - 1] if place else 0
        try:
            with self._file.open("rb") as stream:
                stream.seek(start)
                content = stream.read(ends[place] - start)
        except OSError as error:
            raise InputError(f"Cannot read the cache's {self._file}: {error.strerror}.") from None
        is_array = content.startswith(np.lib.format.MAGIC_PREFIX)
        return self._contents.origins[place], np.load(io.BytesIO(content)) if is_array else content

    @staticmethod
    def write(file: Path, images: Iterable[RawImage]) -> None:
        """Write such a file."""
        origins = []
        ends = []
        with replacing(file) as scratch, scratch.open("wb") as stream:
            for raw in images:
                stream.write(stored_bytes(raw))
                origins.append(raw[0])
                ends.append(stream.tell())
        contents = _Contents(checksum=checksum_of(file), origins=origins, ends=ends)
        write_record(file.with_suffix(".json"), contents)


def stored_bytes(raw: RawImage) -> bytes:
    """Return an image as `Originals` keeps it."""
    _, content = raw
    if isinstance(content, np.ndarray):
        file = io.BytesIO()
        np.save(file, content)
        return file.getvalue()
    return content.read_bytes() if isinstance(content, Path) else content


def _fitted(image: Image.Image, spec: ImageSpec, is_transformed: bool) -> Array:
    """Return the model's square of an image. One that a transform has made fit stays as it is."""
    size = spec.image_size
    if not (is_transformed and image.size == (size, size)):
        image = squared(image, size, spec.rendering)
    return np.asarray(image).reshape(size, size, spec.channels)


@cache
def _threads() -> ThreadPoolExecutor:
    """Pillow decodes and resizes without Python's lock, so threads use several cores."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "fedmeadow-images")
