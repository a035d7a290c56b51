"""Segmentation masks that lie among their images. A mask often gives the class away."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedmeadow.common.data.images import decoding as images
from fedmeadow.common.errors import InputError

_WORD = r"masks?|seg|segmentations?|gt|ground[\W_]?truths?|labels?|anno|annotations?|roi|trimaps?"
_MARK = re.compile(rf"[-_. ]+({_WORD})([-_. ]*\d+)?$|^({_WORD})[-_. ]+", re.IGNORECASE)
_FOLDER = re.compile(rf"(.*[\W_])?({_WORD})", re.IGNORECASE)
_SAMPLES = 9
_SIDE = 256


def find_masks(files: list[Path]) -> set[Path]:
    """Return the files that are named like another's mask, and mostly have a few flat shades."""
    stems = {(file.parent, file.stem) for file in files}
    in_folder = {folder: bool(_FOLDER.fullmatch(folder.name)) for folder, _ in stems}
    beside = {(folder.parent, stem) for folder, stem in stems if not in_folder[folder]}
    suspects: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        plain = _MARK.sub("", file.stem)
        if plain != file.stem and (file.parent, plain) in stems:
            suspects["by name"].append(file)
        elif in_folder[file.parent] and (file.parent.parent, plain) in beside:
            suspects["by folder"].append(file)
    masks = set[Path]()
    for alike in suspects.values():
        sample = alike[:: max(len(alike) // _SAMPLES, 1)]
        if 2 * sum(map(_is_flat, sample)) > len(sample):
            masks.update(alike)
    return masks


def _is_flat(file: Path) -> bool:
    try:
        pixels = images.sample((str(file), file), _SIDE)
    except InputError:
        return False
    counts = np.sort(np.bincount(pixels.ravel()))
    return bool(counts[-8:].sum() >= 0.9 * pixels.size)
