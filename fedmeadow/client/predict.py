"""A model's answers for image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedmeadow.common.data import images
from fedmeadow.common.data.source import list_files
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.text import some

_BATCH = 64


def find_images(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Every file that is named, and the images in folders; and notes on their other files."""
    found, notes = [], []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        files = list_files(path)
        own = [f for f in files if f == path or f.suffix.lower() in images.SUFFIXES]
        if not own:
            raise InputError(f"{path} holds no images.")
        if others := sorted(set(files) - set(own)):
            notes.append(f"Left out, as no images: {some(map(str, others))}.")
        found += own
    return found, notes


def classify_files(model: Classifier, files: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """A row a file. Files that cannot be read are named in an error after the last row."""
    spec, device, errors = model.spec, next(model.parameters()).device, []
    for start in range(0, len(files), _BATCH):
        batch = []
        for file in files[start : start + _BATCH]:
            try:
                batch.append(
                    (file, images.decode((str(file), file), spec.image_size, spec.channels))
                )
            except InputError as error:
                errors.append(str(error))
        if not batch:
            continue
        pixels = torch.from_numpy(np.stack([image for _, image in batch])).to(device)
        with torch.no_grad():
            confidences, labels = model.classify(model.extract(pixels)).softmax(1).max(1)
        for (file, _), label, confidence in zip(
            batch, labels.tolist(), confidences.tolist(), strict=True
        ):
            yield {"path": str(file), "label": spec.classes[label], "confidence": confidence}
    if errors:
        raise InputError("\n".join(errors))
