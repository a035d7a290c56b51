"""A model's answers for image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedmeadow.common.data.images import decoding as images
from fedmeadow.common.data.images.dark_images import (
    MISREAD,
    NEARLY_BLACK,
    WAY_OUT,
    Tone,
    dark_is_allowed,
    judge,
)
from fedmeadow.common.data.source import list_files
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.notices import tell
from fedmeadow.common.text import some

_BATCH = 64
_Answer = tuple[dict[str, Any], Tone]


def find_images(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Every file that is named, and the images in folders; and notes on their other files."""
    found = []
    notes = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        files = list_files(path)
        own = [f for f in files if f == path or images.is_image(f)]
        if not own:
            raise InputError(f"{path} holds no images.")
        others = sorted(set(files) - set(own))
        if others:
            notes.append(f"Left out, as no images: {some(map(str, others))}.")
        found += own
    return found, notes


def masked_classes(model: Classifier) -> list[str]:
    """A warning, if the model has any."""
    masked = [] if model.offset is None else model.offset.isinf().nonzero()[:, 0].tolist()
    names = some((model.spec.classes[label] for label in masked), 10)
    return [f"This model can never predict {names}, for lack of training examples."] * bool(masked)


def classify_files(
    model: Classifier, files: Sequence[Path], probabilities: bool = False
) -> Iterator[dict[str, Any]]:
    """A row a file. Unreadable and nearly black files are named in an error after the last row."""
    errors = list[str]()
    paths = list[str]()
    tones = list[Tone]()
    waiting = list[_Answer]()
    wary = not dark_is_allowed()
    for warning in masked_classes(model):
        tell(warning)
    for row, tone in _answers(model, files, errors, probabilities):
        paths.append(row["path"])
        tones.append(tone)
        # Whether a dark image is a photograph or a wrong scale shows only among all the others.
        if waiting or (wary and tone in NEARLY_BLACK):
            waiting.append((row, tone))
        else:
            yield row
    folders = [f"the folder {Path(path).parent}" for path in paths]
    darkness = judge("this request", paths, tones, [], classes=folders)
    refused = NEARLY_BLACK if darkness.fault else MISREAD
    yield from (row for row, tone in waiting if tone not in refused)
    for note in darkness.notes:
        tell(note)
    dark = [row["path"] for row, tone in waiting if tone in refused]
    if dark:
        errors += [*(f"{path} is nearly black once decoded." for path in dark), WAY_OUT]
    if errors:
        raise InputError("\n".join(errors))


def check_outputs(logits: torch.Tensor, origins: Sequence[object]) -> None:
    """A masked class has the logit -inf, and that is no fault while another class is left."""
    sound = logits.softmax(1).isfinite().all(1).tolist()
    if not all(sound):
        raise InputError(
            f"The model's outputs are NaN or infinite, as for {origins[sound.index(False)]}. Its "
            "training diverged, or a site sent bad weights. Train it again, at lower rates."
        )


def _answers(
    model: Classifier, files: Sequence[Path], errors: list[str], probabilities: bool
) -> Iterator[_Answer]:
    """Files that cannot be read add to `errors`."""
    spec = model.spec
    device = next(model.parameters()).device
    for start in range(0, len(files), _BATCH):
        batch = []
        for file in files[start : start + _BATCH]:
            try:
                raw = (str(file), file)
                shape = (spec.image_size, spec.channels)
                batch.append((file, *images.decode_with_tone(raw, *shape, spec.rendering)))
            except InputError as error:
                errors.append(str(error))
        if not batch:
            continue
        read, pixels, tones = zip(*batch, strict=True)
        with torch.no_grad():
            logits = model.classify(model.extract(torch.from_numpy(np.stack(pixels)).to(device)))
        check_outputs(logits, read)
        answers = answers_of(model, logits, probabilities)
        for file, answer, tone in zip(read, answers, tones, strict=True):
            yield {"path": str(file), **answer}, tone


def answers_of(
    model: Classifier, logits: torch.Tensor, probabilities: bool
) -> Iterator[dict[str, Any]]:
    return iter(model.task.answer_rows(logits.cpu(), model.decision, probabilities))
