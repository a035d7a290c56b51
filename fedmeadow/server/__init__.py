"""The ServerApp, our Grids, checkpoints and the run folder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedmeadow.server.roll_call import connect

__all__ = ["connect"]


def __getattr__(name: str) -> Any:
    # On first use, so that a run folder can be read without loading Flower.
    if name in __all__:
        return getattr(import_module("fedmeadow.server.roll_call"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
