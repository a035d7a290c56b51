"""What was understood of the data, in words, before anything is trained."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedmeadow.common.config.data_table import KINDS
from fedmeadow.common.federation.federation import Federation
from fedmeadow.common.federation.pool import Pool
from fedmeadow.common.inputs.columns import Column
from fedmeadow.common.inputs.rendering import Rendering
from fedmeadow.common.tasks.classification.confusion import classes_in
from fedmeadow.common.text import some


def account_of(federation: Federation) -> str:
    pool = federation.pool
    held = federation.holdings.values()
    train = np.concatenate([own.train for own in held])
    validation = sum(len(own.validation) for own in held)
    trained, tested = (
        Counter(classes_in(pool.labels[rows]).tolist()) for rows in (train, federation.test)
    )
    classes = pool.spec.classes
    by_class = (f"{name} {trained[n]:,}/{tested[n]:,}" for n, name in enumerate(classes))
    given = {span.tested for span in pool.spans}
    noun, nouns = ("finding", "findings") if pool.spec.multi_label else ("class", "classes")
    whose = {True: "the data's own", False: f"a fifth of each {noun}"}
    sentences = [
        f"{len(train):,} training examples of {len(classes)} {nouns} ({some(classes, 10)}), "
        f"{_form(pool)}, "
        + f"{validation:,} validation examples, " * bool(validation)
        + f"and {len(federation.test):,} test examples.",
        *(
            ["The task is multi-label: an example has any number of findings."]
            * pool.spec.multi_label
        ),
        f"Training/test by {noun}: {some(by_class, 20)}.",
        f"The test split is {' or '.join(whose[own] for own in sorted(given))}.",
        *(f"Read with {basis}." for basis in pool.bases[:3]),
        *columns_in_words(pool.spec.columns),
        *([f"The {len(pool.sites)} sites are {some(pool.sites, 10)}."] if pool.sites else []),
        f"No split divides any of its {len(np.unique(pool.groups)):,} groups."
        if pool.is_grouped
        else "No group is named, so each example is split on its own.",
        *([_scale(pool.spec.rendering)] if pool.white or pool.spec.rendering.window else []),
    ]
    return " ".join(sentences)


def _form(pool: Pool) -> str:
    if pool.spec.kind != "images":
        return f"read as {KINDS[pool.spec.kind]}"
    return f"{'colour' if pool.spec.channels > 1 else 'grey'}, about {pool.native_size} pixels"


def columns_in_words(columns: Sequence[Column]) -> list[str]:
    named = {
        "Numbers": [c.name for c in columns if not (c.categories or c.yes_no)],
        "Yes or no": [c.name for c in columns if c.yes_no],
        "Categories": [f"{c.name} ({len(c.categories)})" for c in columns if c.categories],
        "With missing values": [c.name for c in columns if c.flagged],
    }
    return [f"{what}: {some(names, 20)}." for what, names in named.items() if names]


def _scale(rendering: Rendering) -> str:
    if rendering.window == "image":
        return "Each 16-bit or DICOM image is scaled by its own range."
    low, high = rendering.window or (0, rendering.white)
    return f"In 16-bit images, {low:g} is black and {high:g} is white."
