"""Atomic writes, and the versioned, checksummed files that we store."""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.errors import InputError

PARTIAL = ".partial"
# One key only: safetensors writes several in random order, and equal models should be equal files.
_HEADER_KEY = "fedmeadow"
CHECKSUM = "checksum"
_ARRAYS_CHECKSUM = "crc32"  # of format 1, which covered the arrays' bytes alone


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}{PARTIAL}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing_together(folder: Path) -> Iterator[Callable[[str], Path]]:
    """Yield a function from a file's name to its scratch path.

    No file in `folder` is replaced until all are written, so a full disk leaves the old set whole.
    """
    with ExitStack() as files:
        yield lambda name: files.enter_context(replacing(folder / name))


def write_bytes(path: Path, content: bytes, private: bool = False) -> None:
    """Write a file atomically. Only this user can read a `private` one."""
    with replacing(path) as scratch:
        scratch.unlink(missing_ok=True)
        scratch.touch(0o600 if private else 0o666)
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write a file of UTF-8 atomically."""
    write_bytes(path, text.encode())


def check_empty(folder: Path, user: str, ignored: tuple[str, ...] = ()) -> None:
    """Raise InputError, in the name of the command `user`, unless the folder is new or empty."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. {user} needs a new or empty folder.")
    names = [entry.name for entry in folder.iterdir()] if folder.exists() else []
    if any(name not in ignored and not name.endswith(PARTIAL) for name in names):
        raise InputError(f"{folder} is not empty. {user} needs a new or empty folder.")


def make_private(folder: Path) -> None:
    """Make a folder that only this user can look into, or make an existing one so."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        with suppress(PermissionError):  # it is someone else's, who has chosen to share it
            folder.chmod(0o700)


def check_writable(folder: Path) -> None:
    """Make the folder if it is missing, and raise InputError unless it takes a file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from None


def read_header(path: Path) -> Any:
    """Return our header of a safetensors file, which is empty if the file is not ours."""
    with safe_open(path, framework="np") as file:
        return json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))


def checksum_of(value: object) -> int:
    """Return a checksum of plain JSON that ignores its spacing and the order of its keys."""
    as_read = json.loads(json.dumps(value))  # keys become text, and then sort as text
    return zlib.crc32(json.dumps(as_read, sort_keys=True).encode())


@dataclass(frozen=True)
class Format:
    """One kind of stored file, at the version that this release writes. It reads earlier ones."""

    kind: str
    version: int

    def write(
        self,
        path: Path,
        arrays: Mapping[str, Array],
        details: Mapping[str, Any],
        private: bool = False,
    ) -> None:
        """Write arrays, and details that JSON can hold, as one safetensors file."""
        dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        header = {"kind": self.kind, "format": self.version, **details}
        header[CHECKSUM] = _file_checksum(header, dense)
        write_bytes(path, save(dense, {_HEADER_KEY: json.dumps(header, sort_keys=True)}), private)

    def read(self, path: Path) -> tuple[Arrays, dict[str, Any]]:
        """Return the file's arrays and details, or raise InputError if it is not whole."""
        try:
            header = read_header(path)
            with safe_open(path, framework="np") as file:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except FileNotFoundError:
            raise InputError(f"The {self.kind} {path} does not exist.") from None
        except (AttributeError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise self.damaged(path, str(error)) from None
        if not isinstance(header, dict) or header.get("kind") != self.kind:
            raise InputError(f"{path} is not a FedMeadow {self.kind}.")
        self.check_version(path, header.get("format"))
        if header["format"] == 1 and _ARRAYS_CHECKSUM in header:
            whole = header.pop(_ARRAYS_CHECKSUM) == _bytes_checksum(arrays)
        else:
            whole = header.pop(CHECKSUM, None) == _file_checksum(header, arrays)
        if not whole:
            raise self.damaged(path)
        return arrays, {k: v for k, v in header.items() if k not in ("kind", "format")}

    def check_version(self, path: Path, version: object) -> None:
        """Raise InputError unless this release can read a file of that version."""
        if type(version) is not int or version < 1:
            raise self.damaged(path, "it names no format")
        if version > self.version:
            raise InputError(
                f"The {self.kind} {path} has format {version}, and this release reads format "
                f"{self.version}. Upgrade FedMeadow."
            )

    def damaged(self, path: Path, cause: str = "its checksum does not match") -> InputError:
        """Return the error to raise for a damaged file of this kind."""
        return InputError(f"The {self.kind} {path} is damaged: {cause}.")


def _file_checksum(header: Mapping[str, Any], arrays: Arrays) -> int:
    forms = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    return _bytes_checksum(arrays, checksum_of([header, forms]))


def _bytes_checksum(arrays: Arrays, checksum: int = 0) -> int:
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum
