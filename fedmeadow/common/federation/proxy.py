"""The unlabelled examples on which a server distils."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.settings import GENERATOR
from fedmeadow.common.data.cached.image_source import CachedSource
from fedmeadow.common.data.kinds import kind_of
from fedmeadow.common.data.reading import USUAL
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import tell


@dataclass(frozen=True)
class Proxy:
    read: Callable[[], Array]
    digest: str
    notes: list[str]

    @property
    def inputs(self) -> Array:
        """Ask anew for each use, as of `Decoded`."""
        return self.read()


def load_proxy(source: str, spec: ModelSpec, data: Data = USUAL.data) -> Proxy:
    """The source's training examples, in the form that the model takes."""
    with _as_proxy():
        proxy = _images(source, spec) if spec.kind == "images" else _rows(source, spec, data)
    if len(proxy.inputs) < 2:
        noun = "image" if spec.kind == "images" else "row"
        raise InputError(f"distill.proxy: {source} holds one {noun}, and a batch needs two.")
    return proxy


def _images(source: str, spec: ModelSpec) -> Proxy:
    own = CachedSource(source, labelled=False).decoded(
        spec.image_size, spec.channels, spec.rendering
    )
    return Proxy(lambda: own.images, own.digest, own.notes)


def _rows(source: str, spec: ModelSpec, data: Data) -> Proxy:
    from fedmeadow.common.data.rows.unlabelled import read_unlabelled  # Arrow is slow to import

    own = read_unlabelled(source, spec, data)
    return Proxy(lambda: own.inputs, hashlib.sha256(own.inputs.tobytes()).hexdigest(), own.notes)


def proxy_digest(source: str, spec: ModelSpec, data: Data = USUAL.data) -> str:
    if source in ("", GENERATOR):
        return ""
    proxy = load_proxy(source, spec, data)
    for note in proxy.notes:
        tell(f"distill.proxy: {note}")
    return proxy.digest


def check_proxy(source: str) -> None:
    """What can be checked before the image shape is known."""
    if source not in ("", GENERATOR) and _holds_images(source):
        with _as_proxy():
            for note in CachedSource(source, labelled=False).survey.notes:
                tell(f"distill.proxy: {note}")


def _holds_images(source: str) -> bool:
    try:
        return kind_of(source, USUAL) == "images"
    except InputError:  # rows without labels may need the model's columns to be read
        return False


@contextmanager
def _as_proxy() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"distill.proxy: {str(error).removeprefix('data.source: ')}") from None
