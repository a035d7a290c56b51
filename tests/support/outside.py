"""Installs methods as another package would."""

import re
from importlib.metadata import EntryPoint
from pathlib import Path

from fedmeadow.strategies import registry


def _from_the_guide(name):
    guide = (Path(__file__).parents[2] / "docs/guides/extending.md").read_text()
    [code] = (code for code in re.findall("```python\n(.*?)```", guide, re.S) if name in code)
    module = {"__name__": __name__}
    exec(code, module)
    return module[name]


TopK = _from_the_guide("TopK")


def install(monkeypatch, *kinds):
    entries = {
        kind.name: EntryPoint(kind.name, f"{kind.__module__}:{kind.__name__}", "fedmeadow.methods")
        for kind in kinds
    }
    monkeypatch.setattr(registry, "installed_methods", lambda: entries)
