"""Named arrays: the form that a model takes on the wire, on the server and on disk."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]
T = TypeVar("T")


def shapes_of(arrays: Mapping[str, Array]) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def nest(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: array for name, array in arrays.items()}


def unnest(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {name[len(prefix) :]: a for name, a in arrays.items() if name.startswith(prefix)}


def without(prefixes: tuple[str, ...], arrays: Mapping[str, Array]) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.startswith(prefixes)}


def digest_of(arrays: Mapping[str, Array], *texts: str) -> str:
    """The same for the same arrays, in any order."""
    digest = hashlib.sha256(repr(texts).encode())
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.dtype.name, array.shape)).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def check_arrays(arrays: Mapping[str, Array], expected: Shapes) -> None:
    """Raise ValueError unless `arrays` are finite numbers with exactly the expected shapes."""
    check_forms(arrays, expected)
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"'{name}' holds NaN or infinity")


def check_forms(arrays: Mapping[str, Array], expected: Shapes) -> None:
    check_shapes(shapes_of(arrays), expected)
    for name, array in arrays.items():
        if array.dtype.kind not in "fiub":
            raise ValueError(f"'{name}' holds {array.dtype}, not numbers")


def check_shapes(shapes: Shapes, expected: Shapes) -> None:
    odd = sorted(shapes.keys() ^ expected.keys())
    if odd:
        raise ValueError(f"'{odd[0]}' is {'missing' if odd[0] in expected else 'not expected'}")
    for name, shape in shapes.items():
        if shape != expected[name]:
            raise ValueError(f"'{name}' has shape {shape}, not {expected[name]}")


def dot(first: Array, second: Array) -> float:
    """Of flat arrays. Unlike BLAS, einsum gives the same bits whatever the number of threads."""
    return float(np.einsum("i,i->", first, second))
