"""The unlabelled images on which a server distils."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedmeadow.common.config.settings import GENERATOR
from fedmeadow.common.data.cache import CachedSource
from fedmeadow.common.data.decoded import Decoded
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import tell


def load_proxy(source: str, spec: ModelSpec) -> Decoded:
    """The source's training images, in the shape that the model takes."""
    with _as_proxy():
        proxy = CachedSource(source, labelled=False).decoded(
            spec.image_size, spec.channels, spec.rendering
        )
    if len(proxy.images) < 2:
        raise InputError(f"distill.proxy: {source} holds one image, and a batch needs two.")
    return proxy


def proxy_digest(source: str, spec: ModelSpec) -> str:
    if source in ("", GENERATOR):
        return ""
    proxy = load_proxy(source, spec)
    for note in proxy.notes:
        tell(f"distill.proxy: {note}")
    return proxy.digest


def check_proxy(source: str) -> None:
    """What can be checked before the image shape is known."""
    if source not in ("", GENERATOR):
        with _as_proxy():
            for note in CachedSource(source, labelled=False).survey.notes:
                tell(f"distill.proxy: {note}")


@contextmanager
def _as_proxy() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"distill.proxy: {str(error).removeprefix('data.source: ')}") from None
