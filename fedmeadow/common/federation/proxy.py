"""The unlabelled examples on which a server distils."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.settings import GENERATOR
from fedmeadow.common.data.reading import USUAL
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.kinds import kind_of
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.modalities.sources import Unlabelled
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import Notices, tell
from fedmeadow.common.seeds import derive_rng


def load_proxy(source: str, spec: ModelSpec, data: Data = USUAL.data) -> Unlabelled:
    """Return the source's training inputs, in the form that the model takes."""
    return _load(source, spec, data, Notices())


def sample_proxy(inputs: Array, count: int, seed: int, number: int) -> Array:
    """Return the `count` proxy examples of the round with this number."""
    picks = derive_rng(seed, "proxy", number).permutation(len(inputs))[:count]
    return np.asarray(inputs[picks])


def proxy_digest(source: str, spec: ModelSpec, data: Data = USUAL.data) -> str:
    """Return a digest of the proxy's inputs if it has any, and say how they were read."""
    if source in ("", GENERATOR):
        return ""
    return _load(source, spec, data, _told()).digest


def check_proxy(source: str) -> None:
    """Check a proxy, as far as that is possible before the model's spec is known."""
    if source in ("", GENERATOR):
        return
    try:
        kind = kind_of(source, USUAL)
    except InputError:  # rows without labels may need the model's columns to be read
        return
    with _as_proxy():
        modality_named(kind).check_unlabelled(source, _told())


def _load(source: str, spec: ModelSpec, data: Data, notices: Notices) -> Unlabelled:
    with _as_proxy():
        proxy = spec.modality.read_unlabelled(source, spec.inputs, data, notices)
    if len(proxy.inputs) < 2:
        noun = spec.modality.noun.removesuffix("s")
        raise InputError(f"distill.proxy: {source} holds one {noun}, and a batch needs two.")
    return proxy


def _told() -> Notices:
    return Notices(listener=lambda notice: tell(f"distill.proxy: {notice.text}"))


@contextmanager
def _as_proxy() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"distill.proxy: {str(error).removeprefix('data.source: ')}") from None
