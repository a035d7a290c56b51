"""What was understood of the data, in words, before anything is trained."""

from collections import Counter

import numpy as np

from fedmeadow.common.federation.federation import Federation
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
        f"{pool.pooled.form_in_words()}, "
        + f"{validation:,} validation examples, " * bool(validation)
        + f"and {len(federation.test):,} test examples.",
        *(
            ["The task is multi-label: an example has any number of findings."]
            * pool.spec.multi_label
        ),
        f"Training/test by {noun}: {some(by_class, 20)}.",
        f"The test split is {' or '.join(whose[own] for own in sorted(given))}.",
        *(f"Read with {basis}." for basis in pool.bases[:3]),
        *pool.pooled.in_words(),
        *([f"The {len(pool.sites)} sites are {some(pool.sites, 10)}."] if pool.sites else []),
        f"No split divides any of its {len(np.unique(pool.groups)):,} groups."
        if pool.is_grouped
        else "No group is named, so each example is split on its own.",
    ]
    return " ".join(sentences)
