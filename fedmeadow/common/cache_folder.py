"""Where the cache is, what it holds, and what of that can go."""

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fedmeadow.common.config.sources import DOWNLOADS, HUB
from fedmeadow.common.errors import InputError

CACHE_VARIABLE = "FEDMEADOW_CACHE"
DECODED = "decoded"
DOWNLOADED = "downloads"
HANDED = "objects"
LOCK = ".lock"
_SOURCE = "source.txt"  # its time is that of the last use
_DAY = 86400


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    source: str  # empty if an earlier release wrote it
    size: int
    idle_days: float

    @property
    def is_orphan(self) -> bool:
        path = Path(self.source.removeprefix(HUB))
        return not self.source or (path.is_absolute() and not path.exists())


def cache_folder() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    if chosen:
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "fedmeadow"


def mark_used(folder: Path, source: str) -> None:
    with suppress(OSError):  # a cache may be read-only
        file = folder / _SOURCE
        if not file.exists():
            file.write_bytes(os.fsencode(source))
        file.touch()


def list_cache() -> list[CacheEntry]:
    """The most recently used first."""
    entries = []
    for kind in (DECODED, DOWNLOADED, HANDED):
        for folder in filter(_is_ours, (cache_folder() / kind).glob("*")):
            with suppress(FileNotFoundError):  # another process has just changed it
                size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                source = {DOWNLOADED: f"{folder.name} (download)", HANDED: "(from Python)"}.get(
                    kind, ""
                )
                file = folder / _SOURCE
                marked = file.exists()
                if marked:
                    source = os.fsdecode(file.read_bytes())
                idle = time.time() - (file if marked else folder).stat().st_mtime
                entries.append(CacheEntry(folder, source, size, max(idle, 0) / _DAY))
    return sorted(entries, key=lambda entry: entry.idle_days)


def _is_ours(folder: Path) -> bool:
    """The cache may be set to a folder in which the user keeps downloads of their own."""
    if folder.parent.name == DOWNLOADED:
        return folder.name in DOWNLOADS and folder.is_dir()
    return bool(re.fullmatch(r"[0-9a-f]{24}", folder.name)) and folder.is_dir()


def prune_cache(days: float, everything: bool = False) -> list[CacheEntry]:
    """Removes decoded images that are idle or whose source is gone, and returns what went."""
    removed = []
    for entry in list_cache():
        stale = entry.folder.parent.name == DECODED and (entry.is_orphan or entry.idle_days >= days)
        if everything or stale:
            try:
                with FileLock(entry.folder / LOCK, timeout=0):
                    pass
                shutil.rmtree(entry.folder)
            except Timeout:  # it is being written
                continue
            except OSError as error:
                raise InputError(f"Cannot remove {entry.folder}: {error.strerror}.") from None
            removed.append(entry)
    return removed
