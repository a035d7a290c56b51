"""Flower Strategies for use in your own ServerApp."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedmeadow.strategies.attached.mixed.alignment import measure_alignment
    from fedmeadow.strategies.named import CCVR, LDA, FedAvg, FedFD, FedLoGe, FedPW

__all__ = ["CCVR", "LDA", "FedAvg", "FedFD", "FedLoGe", "FedPW", "measure_alignment"]


def __getattr__(name: str) -> Any:
    # On first use, so that the methods' maths can be imported without Flower.
    if name in __all__:
        module = "attached.mixed.alignment" if name == "measure_alignment" else "named"
        return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
