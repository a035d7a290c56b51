"""The cache on disk: where it is, what it holds, and what of that can be removed."""

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fedmeadow.common.config.data_table import DOWNLOADS, HUB
from fedmeadow.common.errors import InputError

CACHE_VARIABLE = "FEDMEADOW_CACHE"
FEATURES_VARIABLE = "FEDMEADOW_FEATURES"  # the Ray engine sets it to a folder that ends with it
DECODED = "decoded"
DOWNLOADED = "downloads"
HANDED = "objects"
LOCK = ".lock"
_SOURCE = "source.txt"  # its time is that of the last use
_DAY = 86400
_LARGE = 128 << 20  # bytes of a copy
_VERY_LARGE = 4 << 30
_SLOW_SIDE = 128  # pixels, from which a network takes longer for an image than its decoding does
_MOST_SHRUNK = 4  # times; a larger original takes longer to decode than that


@dataclass(frozen=True)
class CacheEntry:
    """One folder of the cache, which holds a download or the decoded examples of a source."""

    folder: Path
    source: str  # empty if an earlier release wrote it
    size: int
    idle_days: float

    @property
    def is_orphan(self) -> bool:
        """Whether the source is unknown, or is a path that has gone."""
        path = Path(self.source.removeprefix(HUB))
        return not self.source or (path.is_absolute() and not path.exists())


def cache_folder() -> Path:
    """Return the cache's folder: `$FEDMEADOW_CACHE`, or one in the user's cache folder."""
    chosen = os.environ.get(CACHE_VARIABLE)
    if chosen:
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "fedmeadow"


def is_large_copy(size: int, side: int, original_side: int) -> bool:
    """Say whether images are better read as they are needed than copied into so many bytes.

    Where decoding would hold up the training, a copy may be much larger.
    """
    decodes_in_time = side >= _SLOW_SIDE and original_side <= _MOST_SHRUNK * side
    return size > (_LARGE if decodes_in_time else _VERY_LARGE)


def mark_used(folder: Path, source: str) -> None:
    """Record that a folder of the cache, which was made from `source`, has just been used."""
    with suppress(OSError):  # a cache may be read-only
        file = folder / _SOURCE
        if not file.exists():
            file.write_bytes(os.fsencode(source))
        file.touch()


def list_cache() -> list[CacheEntry]:
    """Return the cache's entries, with the most recently used first."""
    entries = []
    for kind in (DECODED, DOWNLOADED, HANDED):
        for folder in filter(_is_ours, (cache_folder() / kind).glob("*")):
            with suppress(FileNotFoundError):  # another process has just changed it
                entries.append(_read_entry(folder))
    return sorted(entries, key=lambda entry: entry.idle_days)


def _read_entry(folder: Path) -> CacheEntry:
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    mark = folder / _SOURCE
    if mark.exists():
        source = os.fsdecode(mark.read_bytes())
        last_use = mark.stat().st_mtime
    else:
        sources = {DOWNLOADED: f"{folder.name} (download)", HANDED: "(from Python)"}
        source = sources.get(folder.parent.name, "")
        last_use = folder.stat().st_mtime
    return CacheEntry(folder, source, size, max(time.time() - last_use, 0) / _DAY)


def _is_ours(folder: Path) -> bool:
    """Tell our folders from downloads that the user keeps in the same place."""
    if folder.parent.name == DOWNLOADED:
        return folder.name in DOWNLOADS and folder.is_dir()
    return bool(re.fullmatch(r"[0-9a-f]{24}", folder.name)) and folder.is_dir()


def prune_cache(days: float, everything: bool = False) -> list[CacheEntry]:
    """Remove decoded data that has been idle for `days` or has lost its source.

    With `everything`, downloads and stored objects go too. The removed entries are returned.
    """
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
