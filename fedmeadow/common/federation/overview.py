"""What was understood of the data, in words, before anything is trained."""

import numpy as np

from fedmeadow.common.federation.federation import Federation
from fedmeadow.common.text import some


def account_of(federation: Federation) -> str:
    """Return a paragraph on the examples, their targets, their splits and their groups."""
    pool = federation.pool
    clients = federation.clients.values()
    trained = pool.targets[np.concatenate([client.train for client in clients])]
    validation = sum(len(client.validation) for client in clients)
    counts = [f"{len(trained):,} training examples of {trained.in_words()}"]
    counts.append(pool.pooled.form_in_words())
    if validation:
        counts.append(f"{validation:,} validation examples")
    counts.append(f"and {len(federation.test):,} test examples.")
    sentences = [", ".join(counts), *trained.overview(pool.targets[federation.test])]
    tests = {
        "the data's own" if index.has_test else f"a fifth of each {trained.stratum}"
        for index in pool.indexes
    }
    sentences.append(f"The test split is {' or '.join(sorted(tests))}.")
    bases = dict.fromkeys(index.basis for index in pool.indexes if index.basis)
    sentences += [f"Read with {basis}." for basis in bases][:3]
    sentences += pool.pooled.in_words()
    if pool.sites:
        sentences.append(f"The {len(pool.sites)} sites are {some(pool.sites, 10)}.")
    if pool.is_grouped:
        sentences.append(f"No split divides any of its {len(np.unique(pool.groups)):,} groups.")
    else:
        sentences.append("No group is named, so each example is split on its own.")
    return " ".join(sentences)
