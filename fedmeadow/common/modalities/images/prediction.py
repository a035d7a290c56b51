"""Reading image files for a prediction."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedmeadow.common.data.folders import list_files
from fedmeadow.common.data.images.dark_images import (
    MISREAD,
    NEARLY_BLACK,
    WAY_OUT,
    Tone,
    dark_is_allowed,
    judge_darkness,
)
from fedmeadow.common.data.images.decoding import decode_picture, is_image
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.base import Answer, Answering
from fedmeadow.common.modalities.images.spec import ImageSpec
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_BATCH = 64


def find_images(paths: Sequence[Path], notices: Notices) -> list[Path]:
    """Return every file that is named, and the images in the folders that are."""
    found = []
    for path in paths:
        files = list_files(path)
        images = [file for file in files if file == path or is_image(file)]
        if not images:
            raise InputError(f"{path} holds no images.")
        others = sorted(set(files) - set(images))
        if others:
            notices.note(f"Left out, as no images: {some(map(str, others))}.")
        found += images
    return found


def answer_files(
    files: Sequence[Path], spec: ImageSpec, answer: Answering, notices: Notices
) -> Iterator[Answer]:
    """Yield a row a file. Unreadable and nearly black files are named in an error at the end."""
    errors: list[str] = []
    paths: list[str] = []
    tones: list[Tone] = []
    waiting: list[tuple[Answer, Tone]] = []
    is_wary = not dark_is_allowed()
    for row, tone in _answers(files, spec, answer, errors):
        paths.append(row["path"])
        tones.append(tone)
        # Whether a dark image is a photograph or a wrong scale shows only among all the others.
        if waiting or (is_wary and tone in NEARLY_BLACK):
            waiting.append((row, tone))
        else:
            yield row
    folders = [f"the folder {Path(path).parent}" for path in paths]
    darkness = judge_darkness("this request", paths, tones, [], classes=folders)
    refused = NEARLY_BLACK if darkness.fault else MISREAD
    yield from (row for row, tone in waiting if tone not in refused)
    notices.note(*darkness.notes)
    dark = [row["path"] for row, tone in waiting if tone in refused]
    if dark:
        errors += [f"{path} is nearly black once decoded." for path in dark]
        errors.append(WAY_OUT)
    if errors:
        raise InputError("\n".join(errors))


def _answers(
    files: Sequence[Path], spec: ImageSpec, answer: Answering, errors: list[str]
) -> Iterator[tuple[Answer, Tone]]:
    """Yield each file's row and tone. A file that cannot be read adds to `errors` instead."""
    for start in range(0, len(files), _BATCH):
        read = []
        pictures = []
        for file in files[start : start + _BATCH]:
            raw = (str(file), file)
            try:
                pictures.append(decode_picture(raw, spec.image_size, spec.channels, spec.rendering))
                read.append(file)
            except InputError as error:
                errors.append(str(error))
        if not read:
            continue
        answers = answer(np.stack([picture.pixels for picture in pictures]), read)
        for file, row, picture in zip(read, answers, pictures, strict=True):
            yield {"path": str(file), **row}, picture.tone
