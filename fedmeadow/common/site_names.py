"""A client's name as the name of its folder."""

import hashlib
import re

from fedmeadow.common.errors import InputError


def check_name(name: str) -> str:
    """A real site's name is also the name of a folder."""
    if not _is_plain(name):
        raise InputError(
            f"{name!r} cannot name a site. Use up to 64 characters that a folder's name may have."
        )
    return name


def folder_name(name: str) -> str:
    """For a simulated client, whose name may be any text in the user's data."""
    if _is_plain(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:48]}-{digest}"


def _is_plain(name: str) -> bool:
    plain = name.isprintable() and name == name.strip(" .") and not set(name) & set('/\\:*?"<>|')
    return plain and 0 < len(name) <= 64
