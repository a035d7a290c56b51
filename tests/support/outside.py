"""Installs methods as another package would."""

from importlib.metadata import EntryPoint

from fedmeadow.strategies import registry


def install(monkeypatch, *kinds):
    entries = {
        kind.name: EntryPoint(kind.name, f"{kind.__module__}:{kind.__name__}", "fedmeadow.methods")
        for kind in kinds
    }
    monkeypatch.setattr(registry, "installed_methods", lambda: entries)
