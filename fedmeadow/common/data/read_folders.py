"""Class folders: ROOT/CLASS/image, or ROOT/train/CLASS/image beside ROOT/test/CLASS/image."""

from collections import Counter
from pathlib import Path

import numpy as np

from fedmeadow.common.data.columns import TEST, TRAIN, VALIDATION, names_split
from fedmeadow.common.data.images import SUFFIXES
from fedmeadow.common.data.source import Source, Split, index_classes
from fedmeadow.common.data.spelling import class_key, note_merged
from fedmeadow.common.data.validation import labels_among
from fedmeadow.common.errors import InputError
from fedmeadow.common.text import some


def read_folders(root: Path, files: list[Path]) -> Source:
    images = [file.relative_to(root) for file in files if file.suffix.lower() in SUFFIXES]
    folders = sorted({image.parts[0] for image in images if image.parent.name})
    train, test, third = (
        next((f for name in names for f in folders if names_split(f, [name])), "")
        for names in (TRAIN, TEST, VALIDATION)
    )
    held: dict[Path, str] = {}
    # "train" is also a vehicle: it names a split only if it holds folders.
    if not any(image.parts[0] == train and len(image.parts) > 2 for image in images):
        splits = [_by_class(root, images, depth=0)]
    else:
        splits = [
            _by_class(root, [image for image in images if image.parts[0] == name], depth=1)
            for name in (train, test)
            if name
        ]
        if third != test:
            held = _by_class(root, [image for image in images if image.parts[0] == third], depth=1)
    if all(map(names_split, set(splits[0].values()))):
        raise InputError(
            f"{root} has no class folders. Put each image in a folder named for its class, or "
            "name a CSV manifest as the source."
        )
    classes, labels = index_classes(name for split in splits for name in split.values())
    unused = [
        str(f.relative_to(root)) for f in files if not any(f in split for split in (*splits, held))
    ]
    note = f"Left out of {root}, as no image in a class folder in use: {some(unused)}."
    made = [_split(split, labels) for split in splits if split]
    notes = (*([note] if unused else []), *note_merged(root, "class", labels))
    return Source(
        classes,
        made[0],
        made[1] if made[1:] else None,
        notes,
        _recurring(root, splits[0]),
        validation=Split(labels_among(classes, held.values()), lambda: ((str(f), f) for f in held))
        if held
        else None,
    )


def read_loose_images(root: Path, files: list[Path]) -> Source:
    """Every image at any depth, as one class, except those of a test split."""
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    kept = [file for file in images if file.relative_to(root).parts[0].lower() not in TEST]
    return Source([""], _split(dict.fromkeys(kept, ""), {"": 0}))


def _recurring(root: Path, classes: dict[Path, str]) -> tuple[str, ...]:
    """Folders of one name in several class folders suggest that those are no classes."""
    pairs: Counter[tuple[str, str]] = Counter()
    for file, name in classes.items():
        parts = file.parts[len(root.parts) : -1]
        pairs.update((name, class_key(inner)) for inner in parts[parts.index(name) + 1 :][:1])
    counts = Counter(inner for _, inner in pairs)
    shared = sorted(inner for inner, count in counts.items() if count > 1)
    # One name alone, as in CLASS/images/, is only a wrapper.
    return tuple(shared) if len(counts) > 1 and 2 * pairs.total() > len(classes) else ()


def _by_class(root: Path, images: list[Path], depth: int) -> dict[Path, str]:
    return {root / image: image.parts[depth] for image in images if len(image.parts) > depth + 1}


def _split(classes: dict[Path, str], labels: dict[str, int]) -> Split:
    files = sorted(classes, key=lambda file: labels[classes[file]])
    return Split(
        np.array([labels[classes[file]] for file in files]),
        lambda: ((str(file), file) for file in files),
    )
