"""Clients' names as the names of their folders."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import file_key

_MOST_BYTES = 255  # in a folder's name, on the usual file systems


def check_name(name: str) -> str:
    """Return a real site's name, or raise InputError if a folder could not have it."""
    if not _is_plain(name):
        raise InputError(
            f"{name!r} cannot name a site. Use up to 64 characters that a folder's name may have, "
            f"in up to {_MOST_BYTES} bytes of UTF-8."
        )
    return name


def folder_name(name: str) -> str:
    """Return the name of a client's folder. A simulated client's name may be any text."""
    if _is_plain(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:48]}-{digest}"


def check_separate_folders(clients: Iterable[str], parent: Path) -> None:
    """Refuse clients that would share a folder under `parent`, and so their private state."""
    alike: dict[str, list[str]] = {}
    for client in clients:
        alike.setdefault(file_key(folder_name(client)), []).append(client)
    for group in alike.values():
        if len(group) == 1:
            continue
        # Only the file system knows whether it tells them apart.
        existing = next(folder for folder in (parent, *parent.parents) if folder.is_dir())
        with TemporaryDirectory(dir=existing) as trial:
            try:
                for client in group:
                    Path(trial, folder_name(client)).mkdir()
            except FileExistsError:
                raise InputError(
                    f"The clients {' and '.join(map(ascii, group))} would share one folder in "
                    f"{parent}. Rename one of them."
                ) from None


def _is_plain(name: str) -> bool:
    plain = name.isprintable() and name == name.strip(" .") and not set(name) & set('/\\:*?"<>|')
    return plain and 0 < len(name) <= 64 and len(name.encode()) <= _MOST_BYTES
