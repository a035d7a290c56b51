"""Images that are nearly black once decoded. Most were saved on a scale that we cannot see."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.text import some

ALLOW_VARIABLE = "FEDMEADOW_ALLOW_DARK"
WAY_OUT = (
    "That is what becomes of 10 or 12 bits on a scale of 16, and of only the values 0 and 1. Set "
    "data.window for the training, or scale the images to the file's whole range. If they really "
    f"are that dark, set the environment variable {ALLOW_VARIABLE}=1."
)
# Whites, of 255: of 12 and of 14 bits in 16, and of what resizing leaves of a few bright dots.
_DARK = 16
_DIM = 64
_FADED = 4
_MARKED_SHARE = 0.05  # of an image, that hot pixels and burnt-in text may cover
_MARK_SHADES = 3
_FEWEST = 3  # dark images that make a pattern


class Tone(Enum):
    """How bright a decoded image is, and whether its file has 16 bits."""

    NORMAL = auto()
    BLANK = auto()
    DARK = auto()
    BINARY = auto()  # only 0 and 1
    # In a 16-bit file:
    DEEP_NORMAL = auto()
    DEEP_DIM = auto()
    DEEP_DARK = auto()


MISREAD = (Tone.BINARY, Tone.DEEP_DARK)  # as no photograph is
_FAINT = (Tone.DARK, *MISREAD)  # a blank image says nothing of a scale, and may be a class
NEARLY_BLACK = (Tone.BLANK, *_FAINT)
_DEEP = (Tone.DEEP_NORMAL, Tone.DEEP_DIM, Tone.DEEP_DARK)


@dataclass(frozen=True)
class Darkness:
    """The verdict on the nearly black images among some."""

    fault: str  # if there are too many to be chance
    notes: list[str]


def dark_is_allowed() -> bool:
    """Say whether the user accepts dark images. Each site knows its own, so it is no key."""
    return os.environ.get(ALLOW_VARIABLE, "").lower() not in ("", "0", "false", "no")


def tone_of(whole: Array, resized: Array, deep: bool) -> Tone:
    """Return the tone of an image, from its 8-bit pixels before and after resizing."""
    brightest = int(whole.max())
    if deep and _are_marks(whole[whole > _DIM], whole.size):
        brightest = int(whole.max(where=whole <= _DIM, initial=0)) or brightest
    dark = brightest <= _DARK or resized.max() <= _FADED
    if deep and dark:
        return Tone.DEEP_DARK
    if deep:
        return Tone.DEEP_DIM if brightest <= _DIM else Tone.DEEP_NORMAL
    return {0: Tone.BLANK, 1: Tone.BINARY}.get(brightest, Tone.DARK if dark else Tone.NORMAL)


def _are_marks(bright: Array, pixels: int) -> bool:
    """Bright spots that belong to the picture, as in fluorescence, come in many shades."""
    return 0 < len(bright) <= _MARKED_SHARE * pixels and len(np.unique(bright)) <= _MARK_SHADES


def judge_darkness(
    title: str,
    origins: Sequence[str],
    tones: Sequence[Tone],
    parts: Sequence[Sequence[str]],
    classes: Sequence[str] = (),
) -> Darkness:
    """Return whether too many of these images are nearly black, and notes on those that are.

    Each of `parts` names, for every image, a part that holds it, such as its site.
    """
    notes = []
    dim = [origin for origin, tone in zip(origins, tones, strict=True) if tone is Tone.DEEP_DIM]
    if dim:
        notes.append(
            f"{len(dim):,} of the {len(tones):,} images of {title} are 16-bit files that "
            f"are read at a quarter of full brightness or less: {some(dim, 3)}. Give "
            "all images, in training and in use, one scale."
        )
    dark = [tone for tone in tones if tone in NEARLY_BLACK]
    if not dark:
        return Darkness("", notes)

    def crowded(
        places: Sequence[str], kinds: Sequence[Tone], share: float, fewest: int = _FEWEST
    ) -> Iterator[str]:
        members: dict[str, list[int]] = defaultdict(list)
        for row, place in enumerate(places):
            members[place].append(row)
        for place, rows in members.items():
            names = [origins[row] for row in rows if tones[row] in kinds]
            if place and len(names) >= fewest and len(names) > share * len(rows):
                yield (
                    f"{len(names):,} of the {len(rows):,} images in "
                    f"{title if place == title else f'{place} of {title}'} are nearly black once "
                    f"decoded: {some(names, 3)}."
                )

    everything = [title] * len(tones)
    deep = ["the 16-bit files" if tone in _DEEP else "" for tone in tones]
    faults = chain(
        crowded(everything, NEARLY_BLACK, 0.5, 2 if dark == [Tone.BLANK] else 1),
        *(crowded(places, NEARLY_BLACK, 0.5) for places in (*parts, deep)),
        crowded(classes, _FAINT, 0.5),
        crowded(everything, _FAINT, 0.25),
    )
    return Darkness(next(faults, ""), [*crowded(everything, NEARLY_BLACK, 0, 1), *notes])
