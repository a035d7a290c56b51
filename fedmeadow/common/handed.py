"""Objects that a Python program has handed over, under names that an experiment can hold.

Nothing is pickled, so another process finds only those that have a recipe.
"""

import copy
import hashlib
import inspect
import json
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fedmeadow.common.cache_folder import HANDED, cache_folder
from fedmeadow.common.errors import InputError, explain, users_code
from fedmeadow.common.storage import make_private, write_text

if TYPE_CHECKING:
    from torch import nn

_objects: dict[str, object] = {}


def __getattr__(name: str) -> object:
    digest = name.rpartition("_")[2]
    if name not in _objects and re.fullmatch("[0-9a-f]{24}", digest):
        from fedmeadow.common.recipes import follow  # loads PyTorch

        with suppress(FileNotFoundError):
            recipe = _recipe_file(digest).read_text()
            if _digest_of(recipe) == digest:
                _objects[name] = follow(json.loads(recipe))
    if name not in _objects:
        raise AttributeError(f"'{name}' was an object of another process. Hand it over again")
    return _objects[name]


def hand_over(name: str, thing: object) -> str:
    """Keep an object in this module, and return its name in the form `package.module:name`."""
    name = re.sub(r"\W", "_", name)
    _objects[name] = thing
    return f"{__name__}:{name}"


def hand_over_model(module: "nn.Module") -> str:
    """Keep a factory that copies the module, and return the factory's name.

    The name holds a checksum of the layers and the weights, since a run starts from those.
    """
    import torch

    kept = copy.deepcopy(module).cpu()
    checksum = zlib.crc32(repr(module).encode())
    for tensor in kept.state_dict().values():
        if not torch.nn.parameter.is_lazy(tensor):
            checksum = zlib.crc32(tensor.float().numpy().tobytes(), checksum)
    return hand_over(f"{type(module).__name__}_{checksum:08x}", lambda **_: copy.deepcopy(kept))


def hand_over_recipe(thing: object) -> str | None:
    """Return a name by which every process that shares the cache finds an equal object, if any."""
    from fedmeadow.common.recipes import recipe_of  # loads PyTorch

    described = recipe_of(thing)
    if described is None:
        return None
    recipe = json.dumps(described)
    digest = _digest_of(recipe)
    try:
        make_private(cache_folder() / HANDED)
        write_text(_recipe_file(digest), recipe)
    except OSError as error:
        raise InputError(f"Cannot write to the data cache {cache_folder()}: {error}.") from None
    return hand_over(f"{type(thing).__name__}_{digest}", thing)


def hand_over_callable(thing: object) -> str:
    """Keep a callable for this process, under a name that changes with its settings."""
    name = getattr(thing, "__name__", type(thing).__name__)
    return hand_over(f"{name}_{zlib.crc32(_outline(thing, depth=4).encode()):08x}", thing)


def own_callable(key: str, name: str) -> Callable[..., Any]:
    """Return the callable that a key names. A class, or a function of nothing, makes it."""
    try:
        named = resolve_name(name)
    except Exception as error:
        raise InputError(f"{key} = '{name}' cannot be imported: {explain(error)}") from None
    is_factory = inspect.isfunction(named) and not _needs_arguments(named)
    with users_code(f"{key} = '{name}'"):
        found: Callable[..., Any] = named() if isinstance(named, type) or is_factory else named
    if not callable(found):
        raise InputError(f"{key} = '{name}' is a {type(found).__name__}, which cannot be called.")
    return found


def _needs_arguments(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.default is parameter.empty for parameter in parameters)


def _outline(thing: Any, depth: int) -> str:
    """Return a text of an object's settings and code, which is the same in every process."""
    inner: list[object] = []
    if inspect.isfunction(thing):
        code = thing.__code__
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        defaults = thing.__defaults__, thing.__kwdefaults__
        inner = [code.co_code, code.co_names, code.co_consts, *defaults, *cells]
    elif isinstance(thing, partial):
        inner = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, list | tuple | dict):
        inner = list(thing.values() if isinstance(thing, dict) else thing)
    elif callable(thing) and not isinstance(thing, type):
        inner = list(getattr(thing, "__dict__", {}).values())
    outlines = [_outline(each, depth - 1) for each in inner] if depth else []
    return re.sub(r" at 0x\w+[^>]*", "", repr(thing)) + "".join(outlines)


def _recipe_file(digest: str) -> Path:
    return cache_folder() / HANDED / digest / "recipe-1.json"  # with the version of its format


def _digest_of(recipe: str) -> str:
    return hashlib.sha256(recipe.encode()).hexdigest()[:24]
