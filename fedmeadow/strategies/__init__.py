"""Flower Strategies for use in your own ServerApp."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedmeadow.strategies.named import CCVR, LDA, FedAvg, FedFD, FedLoGe, FedPW

__all__ = ["CCVR", "LDA", "FedAvg", "FedFD", "FedLoGe", "FedPW"]


def __getattr__(name: str) -> Any:
    # On first use, so that the methods' maths can be imported without Flower.
    if name in __all__:
        return getattr(import_module("fedmeadow.strategies.named"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
