"""Decodes a source once into memory-mapped arrays, and again only when its files change."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock
from pydantic import BaseModel

from fedmeadow.common.arrays import Array
from fedmeadow.common.data import images
from fedmeadow.common.data.names import BUILT_IN, DOWNLOADS
from fedmeadow.common.data.read_folders import read_folders, read_loose_images
from fedmeadow.common.data.read_idx import IDX_NAME, read_idx
from fedmeadow.common.data.read_named import read_digits, read_download
from fedmeadow.common.data.source import Source, Split, check_class_count, list_files
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.storage import replacing, write_text

CACHE_VARIABLE = "FEDMEADOW_CACHE"
_VERSION = 2  # part of every key: raise it when decoding changes
T = TypeVar("T")


class Survey(BaseModel, frozen=True):
    """What a source holds, found without decoding it."""

    classes: list[str]
    labels: list[int]  # training examples first, then the test split if there is one
    train_count: int
    has_test: bool
    native_size: int
    channels: int
    notes: list[str]


@dataclass(frozen=True)
class Decoded:
    images: Array  # (N, size, size, channels), in the order of the survey's labels
    digest: str


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "fedmeadow"


class CachedSource:
    """If not `labelled`, it is the training images alone, and they need no classes."""

    def __init__(self, name: str, labelled: bool = True) -> None:
        self._name, self._labelled = name, labelled
        try:
            self._files = [] if name in BUILT_IN else _files_of(Path(name))
            stamps = [(str(f), (s := f.stat()).st_size, s.st_mtime_ns) for f in self._files]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        key = hashlib.sha256(json.dumps([_VERSION, name, labelled, stamps]).encode()).hexdigest()[
            :24
        ]
        self._folder = cache_folder() / "decoded" / key

    @cached_property
    def survey(self) -> Survey:
        file = self._folder / "survey.json"
        return self._cached(
            lambda: Survey.model_validate_json(file.read_bytes()),
            lambda: write_text(file, self._take_survey().model_dump_json()),
        )

    def decoded(self, size: int, channels: int) -> Decoded:
        file = self._folder / f"{size}x{channels}.npy"
        digest_file = file.with_suffix(".sha256")
        shape = (len(self.survey.labels), size, size, channels)

        def write() -> None:
            digest = hashlib.sha256()
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            with replacing(file) as scratch, scratch.open("wb") as stream:
                np.lib.format.write_array_header_1_0(stream, header)
                for raw in (raw for split in self._splits for raw in split.images()):
                    pixels = images.decode(raw, size, channels).tobytes()
                    stream.write(pixels)
                    digest.update(pixels)
            write_text(digest_file, digest.hexdigest())

        return self._cached(
            lambda: Decoded(np.load(file, mmap_mode="r"), digest_file.read_text()), write
        )

    def _cached(self, read: Callable[[], T], write: Callable[[], None]) -> T:
        """Workers that start together take turns, so only the first one writes."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / ".lock"):
                try:
                    return read()
                except (FileNotFoundError, EOFError, ValueError):
                    write()
                    return read()
        except OSError as error:
            raise InputError(
                f"Cannot use the data cache {self._folder}: {error.strerror}. "
                f"Set {CACHE_VARIABLE} to another folder."
            ) from None

    @cached_property
    def _source(self) -> Source:
        if self._name == "digits":
            return read_digits()
        if self._name in DOWNLOADS:
            return read_download(self._name, cache_folder() / "downloads" / self._name)
        root, files = Path(self._name), self._files
        if any(file.suffix.lower() == ".parquet" for file in files):
            from fedmeadow.common.data.read_parquet import read_parquet  # Arrow is slow to import

            return read_parquet(root, files, self._labelled)
        if root.is_dir() and any(IDX_NAME.search(file.name) for file in files):
            return read_idx(root, files)
        if root.is_dir() and any(file.suffix.lower() in images.SUFFIXES for file in files):
            return (read_folders if self._labelled else read_loose_images)(root, files)
        raise InputError(f"{root} holds no class folders of images, Parquet files or IDX files.")

    @property
    def _splits(self) -> list[Split]:
        source = self._source
        return [source.train, source.test] if source.test and self._labelled else [source.train]

    def _take_survey(self) -> Survey:
        source = self._source
        check_class_count(self._name, len(source.classes))
        if not len(source.train.labels):
            raise InputError(f"{self._name} holds no training examples.")
        forms = Counter(images.inspect(raw) for split in self._splits for raw in split.images())
        return Survey(
            classes=source.classes,
            labels=np.concatenate([split.labels for split in self._splits]).tolist(),
            train_count=len(source.train.labels),
            has_test=source.test is not None,
            native_size=int(np.median([size for size, _ in forms.elements()])),
            channels=3 if any(coloured for _, coloured in forms) else 1,
            notes=list(source.notes),
        )


def _files_of(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(
            f"data.source: {path} does not exist, and '{path.name}' is no built-in name. "
            + suggest(path.name, BUILT_IN)
        )
    beside = path.parent / "classes.txt"
    return list_files(path) + ([beside] if path.is_file() and beside.is_file() else [])
