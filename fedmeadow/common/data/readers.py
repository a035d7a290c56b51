"""Which reader a source needs, and the files on which it depends."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedmeadow.common.config.sources import BUILT_IN, DOWNLOADS, HUB
from fedmeadow.common.data import images, read_manifest
from fedmeadow.common.data.read_folders import read_folders, read_loose_images
from fedmeadow.common.data.read_hub import read_hub
from fedmeadow.common.data.read_idx import IDX_NAME, read_idx
from fedmeadow.common.data.read_named import read_digits, read_download
from fedmeadow.common.data.read_npz import read_npz
from fedmeadow.common.data.source import Source, list_files
from fedmeadow.common.errors import InputError, suggest


def locate(name: str, labelled: bool, downloads: Path) -> tuple[Callable[[], Source], list[Path]]:
    if name == "digits":
        return read_digits, []
    if name in DOWNLOADS:
        return partial(read_download, name, downloads / name), []
    if name.startswith(HUB):
        local = Path(name.removeprefix(HUB))
        files = list_files(local) if local.is_absolute() else []
        return partial(read_hub, name, files), files
    if not (root := Path(name)).exists():
        raise InputError(
            f"data.source: {root} does not exist, and '{root.name}' is no built-in name. "
            + suggest(root.name, BUILT_IN)
        )
    beside = root.parent / "classes.txt"
    files = list_files(root) + ([beside] if root.is_file() and beside.is_file() else [])
    if labelled and root.is_dir() and images.SUFFIXES & {file.suffix.lower() for file in files}:
        root = read_manifest.manifest_in(root) or root
    if root.is_file() and root.suffix.lower() in read_manifest.SUFFIXES:
        source, named = read_manifest.read_manifest(root)
        if str(root) != name:
            source = replace(source, notes=(f"Read the manifest {root}.", *source.notes))
        return lambda: source, [root, *named]
    return partial(_read_files, root, files, labelled), files


def _read_files(root: Path, files: list[Path], labelled: bool) -> Source:
    suffixes = [file.suffix.lower() for file in files]
    if ".parquet" in suffixes:
        from fedmeadow.common.data.read_parquet import read_parquet  # Arrow is slow to import

        return read_parquet(root, files, labelled)
    if root.is_dir() and any(IDX_NAME.search(file.name) for file in files):
        return read_idx(root, files)
    if root.is_dir() and images.SUFFIXES & set(suffixes):
        return (read_folders if labelled else read_loose_images)(root, files)
    if suffixes.count(".npz") == 1:
        return read_npz(files[suffixes.index(".npz")])
    if root.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{root} is a spreadsheet. Save it as CSV.")
    raise InputError(
        f"{root} holds no class folders of images, Parquet files or IDX files, and is no CSV "
        "manifest or .npz file."
    )
