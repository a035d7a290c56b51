"""The client's side: `attach` for your own ClientApp, and FedMeadow's own ClientApp."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedmeadow.client.app import make_client_app
    from fedmeadow.client.attached.handlers import attach
    from fedmeadow.client.attached.training import wrap_model
    from fedmeadow.client.numpy_client import MeadowClient

__all__ = ["MeadowClient", "attach", "make_client_app", "wrap_model"]

_MODULES = {
    "MeadowClient": "numpy_client",
    "attach": "attached.handlers",
    "make_client_app": "app",
    "wrap_model": "attached.training",
}


def __getattr__(name: str) -> Any:
    # On first use, so that FedMeadow's own ClientApp loads without PyTorch.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
