"""A digest of a user's own method or model factory."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


def code_digest(found: Any) -> str:
    """Of its package, and of the modules beside that which it imports, unless they are installed.

    A script also holds the calls of the API, so of its own text only `found` counts.
    """
    name = getattr(found, "__module__", "__main__").partition(".")[0]
    digest = hashlib.sha256()
    module = sys.modules[name]
    places = [*getattr(module, "__path__", ())] or [getattr(module, "__file__", None) or ""]
    own = [file for place in places for file in _python_files(Path(place))]
    files = _with_neighbours(own, Path(places[0]).parent)
    if name == "__main__":
        files = files[len(own) :]
        with suppress(OSError, TypeError):
            digest.update(inspect.getsource(found).encode())
    for file in files:
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _with_neighbours(own: list[Path], folder: Path) -> list[Path]:
    """Found by reading, since what a process has imported so far differs between processes."""
    files = list(own)
    seen = {"fedmeadow"}
    for file in files if folder.name not in ("site-packages", "dist-packages") else ():
        for name in sorted(set(_imported(file)) - seen):
            seen.add(name)
            beside = [*_python_files(folder / f"{name}.py"), *_python_files(folder / name)]
            files += [one for one in beside if one not in files]  # the loop reaches these too
    return files


def _python_files(place: Path) -> list[Path]:
    if place.name and place.is_dir():
        return sorted(place.rglob("*.py"))
    return [place] if place.is_file() else []


def _imported(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
