"""A simulated federation: one source, split and dealt to named clients."""

import hashlib
from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config import Experiment
from fedmeadow.common.data import partition
from fedmeadow.common.data.cache import CachedSource
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec, default_image_size
from fedmeadow.common.seeds import derive_rng
from fedmeadow.common.text import some

TEST_SHARE = 0.2


@dataclass(frozen=True)
class Holding:
    """One client's examples, as rows of the federation's arrays."""

    train: Array
    validation: Array
    test: Array


@dataclass(frozen=True)
class Federation:
    spec: ModelSpec
    images: Array
    labels: Array
    holdings: dict[str, Holding]
    test: Array
    digest: str
    notes: list[str]


def build_federation(experiment: Experiment) -> Federation:
    source = CachedSource(experiment.data.source)
    survey = source.survey
    if len(survey.classes) < 2:
        raise InputError(f"{experiment.data.source} has one class; a classifier needs two or more.")
    labels = np.array(survey.labels)
    train, test = _train_and_test(labels, survey.train_count, experiment)
    dealt = partition.deal(labels[train], experiment.partition, derive_rng(experiment.seed, "deal"))
    hands = [train[hand] for hand in dealt.hands]
    tests = partition.deal_like(
        labels[test], [labels[hand] for hand in hands], derive_rng(experiment.seed, "deal-test")
    )
    rng = derive_rng(experiment.seed, "validation")
    digits = len(str(len(hands) - 1))
    holdings = {
        f"client-{number:0{digits}}": Holding(
            *partition.hold_out(hand, experiment.data.validation, rng), test[tests[number]]
        )
        for number, hand in enumerate(hands)
    }

    architecture = experiment.model.name
    size = experiment.data.image_size or default_image_size(architecture, survey.native_size)
    spec = ModelSpec(
        architecture=architecture,
        classes=tuple(survey.classes),
        channels=survey.channels,
        image_size=size,
    )
    decoded = source.decoded(size, survey.channels)
    digest = hashlib.sha256(decoded.digest.encode() + labels.tobytes()).hexdigest()
    notes = [*survey.notes, *_disclose(dealt, holdings, experiment)]
    if absent := sorted(set(range(len(spec.classes))) - set(labels[train].tolist())):
        notes.append(f"No training examples of: {some(spec.classes[c] for c in absent)}.")
    return Federation(spec, decoded.images, labels, holdings, test, digest, notes)


def _train_and_test(labels: Array, train_count: int, experiment: Experiment) -> tuple[Array, Array]:
    train, test = np.split(np.arange(len(labels)), [train_count])
    if not len(test):
        # Not the experiment's seed: runs that are compared must be scored on the same examples.
        train, test = partition.stratified_split(labels, TEST_SHARE, derive_rng(0, "test"))
    if 0 < experiment.data.limit < len(train):
        rng = derive_rng(experiment.seed, "limit")
        train = np.sort(rng.choice(train, experiment.data.limit, replace=False))
    rng = derive_rng(experiment.seed, "tail")
    return train[partition.long_tail(labels[train], experiment.partition.imbalance, rng)], test


def _disclose(
    dealt: partition.Dealt, holdings: dict[str, Holding], experiment: Experiment
) -> list[str]:
    notes = []
    if dealt.moved:
        notes.append(
            f"Moved {dealt.moved:,} examples from the largest clients, to give each client "
            f"partition.min-samples = {experiment.partition.min_samples}."
        )
    if empty := [name for name, holding in holdings.items() if not len(holding.train)]:
        notes.append(f"Skipped, with no training examples: {some(empty)}.")
    return notes
