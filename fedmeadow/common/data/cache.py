"""Decodes a source once into memory-mapped arrays, and again only when its files change."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock
from pydantic import BaseModel

from fedmeadow.common.data import images
from fedmeadow.common.data.darkness import WAY_OUT, Darkness, Tone, dark_is_allowed, judge
from fedmeadow.common.data.decoded import Decoded
from fedmeadow.common.data.groups import number_groups
from fedmeadow.common.data.readers import locate
from fedmeadow.common.data.sealed import checksum_of, read_sealed, write_sealed
from fedmeadow.common.data.source import RawImage, Source, Split, check_class_count, check_names
from fedmeadow.common.data.validation import Validation, kept_images, survey_validation
from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import make_private, replacing
from fedmeadow.common.text import printable

CACHE_VARIABLE = "FEDMEADOW_CACHE"
_VERSION = 6  # part of every key: raise it when decoding changes
T = TypeVar("T")


class Survey(BaseModel, frozen=True):
    """What a source holds, found without decoding it."""

    classes: list[str]
    labels: list[int]  # training examples first, then the test split if there is one
    train_count: int
    has_test: bool
    native_size: int
    channels: int
    sites: list[str]  # by example, like `groups`, or empty
    groups: list[int]
    inner_names: list[str]
    notes: list[str]
    validation: Validation = Validation()  # not among the examples above


class _Receipt(BaseModel, frozen=True):
    """Stands beside a file of decoded images."""

    checksum: int  # of the whole file, and quick enough to check at every start
    digest: str  # of its pixels
    too_dark: str
    notes: list[str]


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "fedmeadow"


class CachedSource:
    """If not `labelled`, it is the training images alone, and they need no classes."""

    def __init__(self, name: str, labelled: bool = True) -> None:
        self._name, self._labelled = name, labelled
        try:
            self._read, files = locate(name, labelled, cache_folder() / "downloads")
            stamps = [(str(f), (s := f.stat()).st_size, s.st_mtime_ns) for f in files]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        key = hashlib.sha256(json.dumps([_VERSION, name, labelled, stamps]).encode())
        self._folder = cache_folder() / "decoded" / key.hexdigest()[:24]
        with suppress(OSError):  # named below, if it matters
            make_private(self._folder.parent)

    @cached_property
    def survey(self) -> Survey:
        file = self._folder / "survey.json"
        return self._cached(
            lambda: read_sealed(file, Survey),
            lambda: write_sealed(file, self._take_survey()),
        )

    def decoded(self, size: int, channels: int, validation: bool = False) -> Decoded:
        """The training and test images, or those of the validation split."""
        file = self._folder / f"{'validation-' * validation}{size}x{channels}.npy"
        count = len((self.survey.validation if validation else self.survey).labels)
        beside, shape = file.with_suffix(".json"), (count, size, size, channels)

        name, labelled = self._name, self._labelled

        def renew() -> Decoded:  # not through `self`, which may hold a whole npz in memory
            return CachedSource(name, labelled).decoded(size, channels, validation)

        def read() -> tuple[Decoded, _Receipt]:
            receipt = read_sealed(beside, _Receipt)
            return Decoded(file, receipt.checksum, receipt.digest, receipt.notes, renew), receipt

        decoded, receipt = self._cached(
            read, lambda: write_sealed(beside, self._decode(file, shape, validation))
        )
        if receipt.too_dark and not dark_is_allowed():
            raise InputError(f"{receipt.too_dark} {WAY_OUT}")
        return decoded

    def _decode(self, file: Path, shape: tuple[int, int, int, int], validation: bool) -> _Receipt:
        digest, origins, tones = hashlib.sha256(), [], []
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        with replacing(file) as scratch, scratch.open("wb") as stream:
            np.lib.format.write_array_header_1_0(stream, header)
            for raw in self._images(validation):
                pixels, tone = images.decode_with_tone(raw, *shape[2:])
                stream.write(content := pixels.tobytes())
                digest.update(content)
                origins.append(raw[0])
                tones.append(tone)
        darkness = (
            judge(f"the validation split of {self._name}", origins, tones, [])
            if validation
            else self._judge_darkness(origins, tones)
        )
        return _Receipt(
            checksum=checksum_of(file),
            digest=digest.hexdigest(),
            too_dark=printable(darkness.fault, 2000),
            notes=[printable(note, 2000) for note in darkness.notes],
        )

    def _images(self, validation: bool) -> Iterator[RawImage]:
        if validation and self._source.validation:
            return kept_images(self._source.validation, self.survey.validation)
        return (raw for split in self._splits for raw in split.images())

    def _judge_darkness(self, origins: list[str], tones: list[Tone]) -> Darkness:
        survey, parts, classes = self.survey, [], []
        if self._labelled:
            tested = len(survey.labels) - survey.train_count
            parts = [
                ["the training split" * bool(tested)] * survey.train_count
                + ["the test split"] * tested,
                [f"the site '{site}'" for site in survey.sites],
            ]
            classes = [f"the class '{survey.classes[label]}'" for label in survey.labels]
        return judge(self._name, origins, tones, parts, classes)

    def _cached(self, read: Callable[[], T], write: Callable[[], None]) -> T:
        """Workers that start together take turns, so only the first one writes."""
        with suppress(OSError, ValueError):
            return read()  # outside the lock, so that they check a large file side by side
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / ".lock"):
                with suppress(OSError, ValueError):
                    return read()
                write()
                return read()
        except OSError as error:
            raise InputError(
                f"Cannot use the data cache {self._folder}: {error.strerror}. "
                f"Set {CACHE_VARIABLE} to another folder."
            ) from None

    @cached_property
    def _source(self) -> Source:
        return self._read()

    @property
    def _splits(self) -> list[Split]:
        source = self._source
        return [source.train, source.test] if source.test and self._labelled else [source.train]

    def _take_survey(self) -> Survey:
        source = self._source
        check_class_count(self._name, len(source.classes))
        check_names(self._name, source.classes)
        if not len(source.train.labels):
            raise InputError(f"{self._name} holds no training examples.")
        forms = Counter(images.inspect(raw) for split in self._splits for raw in split.images())
        groups, notes = self._number_groups()
        validation, left_out = survey_validation(self._name, source)
        return Survey(
            classes=source.classes,
            labels=np.concatenate([split.labels for split in self._splits]).tolist(),
            train_count=len(source.train.labels),
            has_test=source.test is not None,
            native_size=int(np.median([size for size, _ in forms.elements()])),
            channels=3 if any(coloured for _, coloured in forms) else 1,
            sites=self._column("sites"),
            groups=groups,
            inner_names=list(map(printable, source.inner_names)),
            notes=[printable(note, 2000) for note in (*source.notes, *notes, *left_out)],
            validation=validation,
        )

    def _column(self, meaning: str) -> list[str]:
        cells = [cell for split in self._splits for cell in getattr(split, meaning)]
        if cells and len(cells) != sum(len(split.labels) for split in self._splits):
            raise InputError(f"{self._name} gives {meaning} for only some of its examples.")
        return cells

    def _number_groups(self) -> tuple[list[int], list[str]]:
        groups, source = self._column("groups"), self._source
        if source.ranked_groups and all(group.isdecimal() for group in groups):
            return np.unique(list(map(int, groups)), return_inverse=True)[1].tolist(), []
        return number_groups(self._name, groups, self._column("sites"), len(source.train.labels))
