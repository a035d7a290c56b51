"""Python objects among a run's settings: a Dataset or arrays, a model, and a method's class."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

import numpy as np

from fedmeadow.common.errors import InputError
from fedmeadow.common.handed import hand_over, hand_over_model
from fedmeadow.strategies import registry


@contextmanager
def named_objects(overrides: Mapping[str, Any], inline: bool) -> Iterator[dict[str, Any]]:
    """Yield the same settings, with a name in the place of each object."""
    named = {key: v.item() if isinstance(v, np.generic) else v for key, v in overrides.items()}
    source = named.get("data.source")
    if _is_data(source):
        # Arrow is slow to import.
        from fedmeadow.common.data.readers.stored_object import store_object

        named["data.source"] = store_object(source)
    model = named.get("model.name")
    if callable(model):
        named["model.name"] = _name_model(model, inline)
    method = named.get("method")
    parts = method if isinstance(method, list | tuple) else [method]
    with ExitStack() as stack:
        if any(isinstance(part, type) for part in parts):
            _require_inline("method", inline, "install it as a package's entry point")
            names = (
                stack.enter_context(_installed(p)) if isinstance(p, type) else p for p in parts
            )
            named["method"] = "+".join(map(str, names))
        yield named


def _is_data(source: object) -> bool:
    if isinstance(source, list | tuple):
        return not all(isinstance(item, str | Path | int | float) for item in source)
    return not isinstance(source, str | Path | int | float | None)


def _name_model(model: Any, inline: bool) -> str:
    from torch import nn

    module = model.__module__
    name = getattr(model, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is model and (inline or module != "__main__"):
        return f"{module}:{name}"
    _require_inline("model.name", inline, "put a factory into a file, and name it 'module:factory'")
    return hand_over_model(model) if isinstance(model, nn.Module) else hand_over(name, model)


@contextmanager
def _installed(kind: type) -> Iterator[str]:
    name = getattr(kind, "name", "")
    installed = registry.installed_methods()
    if not name or name in registry.METHODS:
        raise InputError(f'method: give {kind.__name__} a name of its own, as in name = "mine".')
    before = dict(installed)
    installed[name] = EntryPoint(name, hand_over(f"method_{name}", kind), registry.ENTRY_POINTS)
    try:
        yield name
    finally:
        installed.clear()
        installed.update(before)


def _require_inline(key: str, inline: bool, otherwise: str) -> None:
    if not inline:
        raise InputError(
            f'{key} is an object of this process, which workers cannot see. Pass engine="inline", '
            f"or {otherwise}."
        )
