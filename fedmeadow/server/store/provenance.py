"""Digests of all that decides a model beside its settings: data, others' code, and weights."""

import ast
import hashlib
import inspect
import sys
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedmeadow.common import handed
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.models.spec import is_factory
from fedmeadow.common.models.weights_file import locate_weights
from fedmeadow.strategies.registry import METHODS, part_class, split_method

WEIGHTS = "model.pretrained"
_when_loaded: dict[object, str] = {}


class Provenance(BaseModel, frozen=True):
    """The digests of a run's inputs, by which a later run knows whether it has the same."""

    data: str  # the pixels and labels
    arrangement: str = ""  # the splits, and the names of classes and sites
    code: dict[str, str] = {}  # by outside method and model factory; and the pre-trained file

    def changes(self, now: "Provenance") -> list[str]:
        """Return what differs, in words. A digest that either side lacks is no difference."""
        differences = []
        if self.data != now.data or self.arrangement not in ("", now.arrangement):
            differences.append("the data")
        for name in changed(self.code, now.code):
            differences.append(name if name == WEIGHTS else f"the code of '{name}'")
        return differences


def code_digests(experiment: Experiment) -> dict[str, str]:
    """Return a digest of each outside method, model factory, transform and loss, by its name."""
    outside = (name for name in split_method(experiment.method) if name not in METHODS)
    objects: dict[str, Any] = {name: part_class(name) for name in outside}
    for name in filter(is_factory, experiment.model.names):
        module, attribute = name.split(":")
        with suppress(Exception):  # building the model says what is wrong with it
            objects[name] = getattr(import_module(module), attribute)
    for name in filter(None, [experiment.data.own_transform, experiment.train.loss]):
        module = name.partition(":")[0]
        if module not in ("__main__", handed.__name__):  # a handed object's name is its digest
            with suppress(Exception):
                objects[name] = import_module(module)  # the object itself may be a library's
    return {name: _running_digest(found) for name, found in objects.items()}


def weights_digest(experiment: Experiment) -> dict[str, str]:
    """Return a digest of the pre-trained file or the Hub's model, if that is still there."""
    brought = modality_named(experiment.data.kind).settings.start_digest(experiment.model)
    if brought:
        return {WEIGHTS: brought}
    source = experiment.model.pretrained
    if isinstance(source, str):
        with suppress(InputError), locate_weights(source).open("rb") as file:
            return {WEIGHTS: hashlib.file_digest(file, "sha256").hexdigest()}
    return {}


def changed(stored: dict[str, str], now: dict[str, str]) -> list[str]:
    """Return the names that both have, with different digests."""
    return sorted(name for name in stored.keys() & now.keys() if stored[name] != now[name])


def blend(first: str, second: str) -> str:
    """Return the digest of a result that two versions shaped. It equals neither if they differ."""
    return first if first == second else hashlib.sha256((first + second).encode()).hexdigest()


def _running_digest(found: Any) -> str:
    """Return a digest of the code that runs, which is what was loaded before any later edit."""
    now = _code_digest(found)
    return blend(_when_loaded.setdefault(found, now), now)


def _code_digest(found: Any) -> str:
    """Return a digest of the package that defines `found`, and of its imports from beside it.

    A script also holds the calls of the API, so of its text only the source of `found` counts.
    """
    while isinstance(found, partial):  # its own module is the standard library's
        found = found.func
    home = found.__name__ if inspect.ismodule(found) else getattr(found, "__module__", "__main__")
    name = home.partition(".")[0]
    digest = hashlib.sha256()
    module = sys.modules[name]
    places = [*getattr(module, "__path__", ())] or [getattr(module, "__file__", None) or ""]
    package = [file for place in places for file in _python_files(Path(place))]
    files = _with_neighbours(package, Path(places[0]).parent)
    if name == "__main__":
        files = files[len(package) :]
        with suppress(OSError, TypeError):
            digest.update(inspect.getsource(found).encode())
    for file in files:
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _with_neighbours(package: list[Path], folder: Path) -> list[Path]:
    """Return the package's files, and after them the files in `folder` that they import.

    Imports are found by reading, since what has been imported so far differs between processes.
    """
    files = list(package)
    if folder.name in ("site-packages", "dist-packages"):
        return files  # its neighbours are other people's libraries
    seen = {"fedmeadow"}
    for file in files:
        for name in sorted(_imported(file.read_bytes()) - seen):
            seen.add(name)
            beside = [*_python_files(folder / f"{name}.py"), *_python_files(folder / name)]
            files += [found for found in beside if found not in files]  # the loop reaches these too
    return files


def _python_files(place: Path) -> list[Path]:
    if place.name and place.is_dir():
        return sorted(place.rglob("*.py"))
    return [place] if place.is_file() else []


@cache  # a comparison asks about one package many times
def _imported(source: bytes) -> frozenset[str]:
    """Return the top-level name of each absolute import in a file's source."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return frozenset(name.partition(".")[0] for name in names)
