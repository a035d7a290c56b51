"""An object as a recipe: the calls by name that make an equal one, written as JSON.

So a transform, a loss or a Dataset reaches the workers of a simulation without a pickle. A recipe
holds no code, and stays in the user's own cache: no peer sends one, and no model file holds one.
"""

import inspect
import sys
from enum import Enum
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedmeadow.common.device import same_draws

_MOST_VALUES = 1_000_000  # of an array, such as a loss's weights or a subset's indices
# These transforms of torchvision store one value as None, which their constructors do not accept.
_STORED_AS_NONE = {"ColorJitter": 0, "RandomErasing": "random"}
_PLAIN = bool | int | float | str | None


def recipe_of(thing: object) -> Any:
    """Return the recipe of an object, or None if none would make an equal one.

    As in scikit-learn's `clone`, each argument is read from the attribute of its name.
    """
    try:
        recipe = _describe(thing)
        return recipe if _are_equal(thing, follow(recipe)) else None
    except Exception:  # a user's constructor may raise anything
        return None


def follow(recipe: Any) -> Any:
    """Return the object that a recipe describes."""
    with same_draws():
        return _make(recipe)


def importable_name(thing: object) -> str | None:
    """Return the name by which this module-level class or function can be imported, if it is."""
    module = getattr(thing, "__module__", "")
    name = getattr(thing, "__name__", "")
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is thing else None


def _make(recipe: Any) -> Any:
    if isinstance(recipe, list):
        return list(map(_make, recipe))
    if not isinstance(recipe, dict):
        return recipe
    named = resolve_name(recipe["name"])
    if "args" not in recipe:
        return named
    keywords = {key: _make(value) for key, value in recipe["keywords"].items()}
    return named(*_make(recipe["args"]), **keywords)


def _describe(thing: Any) -> Any:
    if isinstance(thing, Enum):
        return {"name": f"{_name_of(type(thing))}.{thing.name}"}
    if isinstance(thing, np.generic):
        return thing.item()
    if isinstance(thing, _PLAIN):
        return thing
    if isinstance(thing, list):
        return list(map(_describe, thing))
    if isinstance(thing, tuple | range | nn.ModuleList):
        return _call(_name_of(list if isinstance(thing, range) else type(thing)), list(thing))
    if isinstance(thing, dict):
        return _call("builtins:dict", list(thing.items()))
    if isinstance(thing, Path):
        return _call("pathlib:Path", str(thing))
    if isinstance(thing, torch.dtype):
        return {"name": str(thing).replace(".", ":")}
    if isinstance(thing, Tensor) and thing.numel() <= _MOST_VALUES:
        return _call("torch:tensor", thing.tolist(), dtype=thing.dtype)
    if isinstance(thing, np.ndarray) and thing.size <= _MOST_VALUES:
        return _call("numpy:array", thing.tolist(), dtype=thing.dtype.str)
    if isinstance(thing, partial):
        return _call("functools:partial", thing.func, *thing.args, **thing.keywords)
    if isinstance(thing, nn.Sequential):
        return _call(_name_of(type(thing)), *thing)
    if isinstance(thing, type) or inspect.isroutine(thing):
        return {"name": _name_of(thing)}
    # Anything else, such as an open file, might do harm if it were made a second time.
    if not (callable(thing) or isinstance(thing, Dataset)):
        raise TypeError(f"a {type(thing).__name__} has no recipe")
    parameters = inspect.signature(type(thing)).parameters
    keywords = {name: getattr(thing, name) for name in parameters if hasattr(thing, name)}
    meant = _STORED_AS_NONE.get(type(thing).__name__)
    keywords = {name: meant if value is None else value for name, value in keywords.items()}
    return _call(_name_of(type(thing)), **keywords)


def _call(name: str, /, *args: object, **keywords: object) -> dict[str, Any]:
    described = {key: _describe(value) for key, value in keywords.items()}
    return {"name": name, "args": _describe(list(args)), "keywords": described}


def _name_of(thing: object) -> str:
    name = importable_name(thing)
    if name is None or name.startswith("__main__:"):
        raise TypeError(f"no other process can import {thing!r}")
    return name


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two objects by all that they hold."""
    if first is second:
        return True
    if isinstance(first, Tensor | np.ndarray):
        return bool(first.dtype == second.dtype and first.tolist() == second.tolist())
    if isinstance(first, list | tuple | range):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_equal(first[k], second[k]) for k in first)
    if isinstance(first, partial):
        return _are_equal(*([each.func, each.args, each.keywords] for each in (first, second)))
    if isinstance(first, type) or inspect.isroutine(first) or not hasattr(first, "__dict__"):
        return bool(first == second)
    return type(first) is type(second) and _are_equal(vars(first), vars(second))
