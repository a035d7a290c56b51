"""Which reader a source needs, and the files on which it depends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fedmeadow.common.config.data_table import BUILT_IN, DATASET, DOWNLOADS, HUB
from fedmeadow.common.data.files.parquet_file import ParquetFile
from fedmeadow.common.data.files.read_frame import EXCEL, PARQUET
from fedmeadow.common.data.folders import existing, list_files
from fedmeadow.common.data.images.decoding import is_image
from fedmeadow.common.data.listing import Listing
from fedmeadow.common.data.readers import image_table
from fedmeadow.common.data.readers.folder_tables import tables_in
from fedmeadow.common.data.readers.read_dataset import read_factory
from fedmeadow.common.data.readers.read_folders import read_loose_images
from fedmeadow.common.data.readers.read_hub import read_hub
from fedmeadow.common.data.readers.read_idx import IDX_NAME, read_idx
from fedmeadow.common.data.readers.read_layout import read_layout
from fedmeadow.common.data.readers.read_manifest import read_manifest
from fedmeadow.common.data.readers.read_named import read_digits, read_download
from fedmeadow.common.data.readers.read_npz import read_npz
from fedmeadow.common.data.readers.read_parquet import read_parquet
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError

_TABLES = (*image_table.SUFFIXES, *EXCEL, PARQUET)


@dataclass(frozen=True)
class Located:
    """A source that has been found, and need not be read if the cache knows its files.

    Attributes:
        read: Lists its examples.
        files: Those on which it depends.
        digest: One of its content, where no files stand for that.
    """

    read: Callable[[], Listing]
    files: list[Path] = field(default_factory=list)
    digest: str = ""


def locate(name: str, labelled: bool, downloads: Path, reading: Reading) -> Located:
    """Find a source of images. Unless it is `labelled`, only its training images are needed."""
    if name == "digits" or name in DOWNLOADS:
        reading.check_has_named(name, [])
        download = partial(read_download, name, downloads / name)
        return Located(read_digits if name == "digits" else download)
    if name.startswith(DATASET):
        if not labelled:  # sites read the proxy that the server names
            raise InputError(f"{name} is code, which only data.source may name.")
        examples, digest = read_factory(name, reading)
        return Located(lambda: examples, digest=digest)
    if name.startswith(HUB):
        local = Path(name.removeprefix(HUB))
        files = list_files(local) if local.is_absolute() else []
        return Located(partial(read_hub, name, files, reading), files)
    root = existing(name, BUILT_IN)
    beside = root.parent / "classes.txt"
    files = list_files(root) + ([beside] if root.is_file() and beside.is_file() else [])
    # Tables are read now, since they may name files elsewhere.
    if root.is_file() and root.suffix.lower() in _TABLES and not _packs_images(root):
        listing = read_manifest(root, reading)
        files = [root]
    else:
        images = _images_in(root, files) if labelled and tables_in(root, files, _TABLES) else []
        if not images:
            return Located(partial(_read_files, root, files, labelled, reading), files)
        listing = read_layout(root, files, images, reading)
    named = [entry.file for entry in listing.entries]
    return Located(partial(listing.finished, reading), [*dict.fromkeys(files + named)])


def _packs_images(file: Path) -> bool:
    if file.suffix.lower() == PARQUET:
        return ParquetFile(file).holds_images
    return bool(IDX_NAME.search(file.name))


def _images_in(root: Path, files: list[Path]) -> list[Path]:
    """Return the image files, unless the folder's examples are packed in other files."""
    manifest = sum(f.parent == root and f.suffix.lower() == ".csv" for f in files) == 1
    images = list(filter(is_image, files)) if root.is_dir() else []
    if not images or (manifest and len(images) > len(files) / 2):
        return images
    return [] if any(map(_packs_images, files)) else images


def _read_files(root: Path, files: list[Path], labelled: bool, reading: Reading) -> Listing:
    suffixes = [file.suffix.lower() for file in files]
    if ".parquet" in suffixes:
        return read_parquet(root, files, labelled, reading)
    if root.is_dir() and any(IDX_NAME.search(file.name) for file in files):
        reading.check_has_named(root, [])
        return read_idx(root, files)
    images = _images_in(root, files)
    if images:
        if not labelled:
            return read_loose_images(root, files)
        return read_layout(root, files, images, reading).finished(reading)
    if suffixes.count(".npz") == 1:
        return read_npz(files[suffixes.index(".npz")], reading)
    if root.suffix.lower() in (".xls", ".ods"):
        raise InputError(f"{root} is a spreadsheet. Save it as .xlsx or CSV.")
    raise InputError(
        f"{root} holds no class folders of images, Parquet files or IDX files, and is no CSV "
        "manifest or .npz file."
    )
