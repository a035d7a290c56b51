"""From the sites' cards to one list of classes and one image shape."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.classes import agree_on_classes
from fedmeadow.common.data.spelling import class_key
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import READ_AS_GREY, choose_spec
from fedmeadow.common.protocol.handshake import Card, Roster
from fedmeadow.common.text import some


def agree(cards: Mapping[str, Card], experiment: Experiment) -> Roster:
    cards = dict(sorted(cards.items()))
    held = {name: card.classes for name, card in cards.items()}
    classes, notes = agree_on_classes(held, experiment.data.classes, natural=True)
    if len(classes) < 2:
        raise InputError("The sites have one class between them; a classifier needs two or more.")
    native = max(card.native_size for card in cards.values())
    channels = 3 if any(card.channels > 1 for card in cards.values()) else 1
    spec = choose_spec(experiment, classes, channels, native)
    if channels > spec.channels:
        notes.append(READ_AS_GREY)
    if grey := [name for name, card in cards.items() if card.channels < spec.channels]:
        notes.append(f"The grey images of {some(grey)} are read as colour, like the others'.")
    if small := [f"{n} ({c.native_size})" for n, c in cards.items() if c.native_size < native]:
        notes.append(
            f"Images are smaller than the others' {native} pixels at {some(small)}. All are "
            f"scaled to {spec.image_size}."
        )
    twins = Counter(card.data_digest for card in cards.values())
    if copies := [name for name, card in cards.items() if twins[card.data_digest] > 1]:
        notes.append(
            f"These sites hold the same data as another, so it counts twice: {some(copies)}."
        )
    labels = {class_key(name): label for label, name in enumerate(classes)}
    precisions = {card.precision for card in cards.values()}
    digests = json.dumps({name: card.data_digest for name, card in cards.items()})
    return Roster(
        samples={name: card.samples for name, card in cards.items()},
        counts={
            name: card.counts.renumbered([labels[class_key(held)] for held in card.classes])
            for name, card in cards.items()
            if card.counts is not None
        },
        limits={name: card.limit for name, card in cards.items()},
        domains=["all"],
        homes={},
        model=spec,
        precision=precisions.pop() if len(precisions) == 1 else "auto",
        device=" and ".join(sorted({card.device for card in cards.values()})),
        data_digest=hashlib.sha256(digests.encode()).hexdigest(),
        arrangement="",  # each site's own is on its card, to which it is held
        notes=notes,
    )
