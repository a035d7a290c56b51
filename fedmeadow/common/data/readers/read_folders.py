"""Class folders: ROOT/CLASS/image, ROOT/SPLIT/CLASS/image or ROOT/CLASS/SPLIT/image."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from fedmeadow.common.data.images.decoding import is_image
from fedmeadow.common.data.listing import Listing
from fedmeadow.common.data.readers.entries import FileListing, ImageFile
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.cells import index_classes
from fedmeadow.common.names.column_roles import (
    TEST,
    TRAIN,
    VALIDATION,
    heading_key,
    names_split,
    split_in,
    usual_split,
)
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.tasks.labels import LabelForm
from fedmeadow.common.text import some

_HOLDER = re.compile(r"images?|imgs?|jpe?gs?|pngs?|dicoms?|files|unlabell?ed")  # of no one class
_PART = re.compile(
    r"(^|[\W_])(part|batch|fold|chunk|shard|dis[ck]|vol|volume|zip|archive|images?|set|split)"
    r"[\W_]*\d+([\W_]*of[\W_]*\d+)?$|-\d{8}T\d{6}Z",
    re.IGNORECASE,
)
IF_CLASSES = (
    'If the folders are the classes, list them in data.classes, or set data.label-column = "none".'
)
Paths = dict[Path, tuple[str, ...]]  # each image's folders, below some root
# The labels of a split that has no class folders, from the training classes; and their table.
LookUp = Callable[[list[Path], set[str]], tuple[Path, dict[Path, str]] | None]


def read_folders(root: Path, images: list[Path], look_up: LookUp | None) -> FileListing:
    """List the images, each with the name of its class folder.

    Without `look_up`, a test folder that has no class folders stands for no test split at all.
    """
    paths = {image: image.parts[len(root.parts) : -1] for image in images}
    listing = FileListing(root, LabelForm.CLASSES, basis="labels from the class folders")
    splits = _split_folders(paths) or _splits_within_classes(paths) or {"train": paths}
    train = {file: folders for file, folders in splits.pop("train").items() if folders}
    labelled = {"train": {file: folders[0] for file, folders in train.items()}}
    classes = set(labelled["train"].values())
    if all(map(names_split, classes)):
        raise InputError(
            f"{root} has no class folders. Put each image in a folder named for its class, or "
            "add a CSV table with headings that gives each image's label."
        )
    for split, split_paths in splits.items():
        labelled[split] = _label_split(root, split, split_paths, classes, look_up, listing)
        if not labelled[split] and not look_up:
            break
    order = index_classes(name for labels in labelled.values() for name in labels.values())[1]
    listing.entries = [
        ImageFile(file, label, {"split": split})
        for split, labels in labelled.items()
        for file, label in sorted(labels.items(), key=lambda pair: order[pair[1]])
    ]
    listing.class_doubts += _doubt_names(root, sorted(classes), train)
    listing.inner_names = _recurring(train)
    return listing


def read_loose_images(root: Path, files: list[Path]) -> Listing:
    """List every image at any depth as one class, except those of a test split."""
    images = filter(is_image, files)
    kept = [file for file in images if file.relative_to(root).parts[0].lower() not in TEST]
    listing = Listing(root)
    listing.add(str(root), [0] * len(kept), images=lambda: ((str(file), file) for file in kept))
    return listing


def _split_folders(paths: Paths) -> dict[str, Paths]:
    tops = sorted({folders[0] for folders in paths.values() if folders})
    chosen = {}
    for split, names in (("train", TRAIN), ("test", TEST[:2]), ("val", VALIDATION)):
        exact = [top for name in names for top in tops if names_split(top, [name])]
        near = [top for top in tops if split_in(top) == split]  # such as seg_train
        if exact or len(near) == 1:
            chosen[split] = (exact or near)[0]
    splits = {split: _unwrapped(_below(top, paths)) for split, top in chosen.items()}
    # "train" is also a vehicle: it names a split only if it holds folders.
    if not any(splits.get("train", {}).values()):
        return {}
    return splits if len(splits) > 1 or names_split(chosen["train"]) else {}


def _below(top: str, paths: Paths) -> Paths:
    return {file: folders[1:] for file, folders in paths.items() if folders[:1] == (top,)}


def _unwrapped(paths: Paths) -> Paths:
    """Unpacking often leaves train/train/CLASS, or train/images/CLASS."""
    tops = {folders[0] if folders else "" for folders in paths.values()}
    top = tops.pop() if len(tops) == 1 else ""
    is_wrapper = split_in(top) or _HOLDER.fullmatch(heading_key(top))
    return _unwrapped(_below(top, paths)) if is_wrapper else paths


def _splits_within_classes(paths: Paths) -> dict[str, Paths]:
    inner = {file: usual_split("".join(folders[1:2])) for file, folders in paths.items() if folders}
    if not all(inner.values()) or not {"train"} < set(inner.values()):
        return {}
    return {
        split: {file: paths[file][:1] + paths[file][2:] for file in inner if inner[file] == split}
        for split in ("train", "test", "val")
        if split in inner.values()
    }


def _label_split(
    root: Path,
    split: str,
    paths: Paths,
    classes: set[str],
    look_up: LookUp | None,
    listing: FileListing,
) -> dict[Path, str]:
    labels = {file: folders[0] for file, folders in paths.items() if folders}
    names = set(labels.values())
    if set(map(class_key, names)) & set(map(class_key, classes)):
        return labels
    folder = root / next(iter(paths)).parts[len(root.parts)]
    found = look_up(list(paths), classes) if look_up else None
    if found:
        listing.basis += f", and for {folder.name} from {found[0].name}"
        listing.tables.append(found[0])
        return found[1]
    if set(map(class_key, names)) <= {"unknown"}:
        listing.notices.note(f"Left out, since its {len(paths):,} images have no labels: {folder}.")
        return {}
    if split == "test":
        listing.class_doubts.append(
            f"{folder} holds the folders {some(sorted(names))}, and none is among the training "
            f"classes, {some(sorted(classes))}. {IF_CLASSES}"
        )
    return labels


def _doubt_names(root: Path, classes: list[str], paths: Paths) -> list[str]:
    inner = {folders[1] for folders in paths.values() if folders[1:]}
    if len(classes) == 1 and len(inner) > 1:
        folder = next(file.parents[len(folders) - 1] for file, folders in paths.items())
        return [
            f"{root} would have one class, since all its images are in {folder}, which holds "
            f"{some(sorted(inner))}. Set data.source to {folder}. {IF_CLASSES}"
        ]
    splits = [name for name in classes if names_split(name) and class_key(name) != "train"]
    near = [name for name in classes if split_in(name)]
    parts = [name for name in classes if _PART.search(name)]
    holders = [name for name in classes if _HOLDER.fullmatch(heading_key(name))]
    for names, like in (
        (splits or (near if 2 * len(near) > len(classes) else []), "splits"),
        (parts if len(parts) > 1 else holders, "parts of a download"),
    ):
        if names:
            return [
                f"In {root}, the folders {some(names)} read like {like}, not like classes. Name a "
                f"table of labels as data.source, or move them. {IF_CLASSES}"
            ]
    return []


def _recurring(paths: Paths) -> tuple[str, ...]:
    """Folders of one name in several class folders suggest that those are no classes."""
    nested = (folders for folders in paths.values() if len(folders) > 1)
    pairs = Counter((folders[0], class_key(folders[1])) for folders in nested)
    counts = Counter(inner for _, inner in pairs)
    shared = sorted(inner for inner, count in counts.items() if count > 1)
    # One name alone, as in CLASS/images/, is only a wrapper.
    return tuple(shared) if len(counts) > 1 and 2 * pairs.total() > len(paths) else ()
