"""One or more sources as one table of examples, with one image shape and one list of classes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config import Experiment
from fedmeadow.common.data.cache import CachedSource, Survey
from fedmeadow.common.data.source import class_key
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec, default_image_size
from fedmeadow.common.text import some


@dataclass(frozen=True)
class Pool:
    spec: ModelSpec
    domains: list[str]  # one a source
    train_counts: list[int]  # a source's rows begin with this many training examples
    labels: Array
    origins: Array  # each row's domain, by number
    decoded: list[Array]
    digest: str
    notes: list[str]

    def images(self, rows: Array) -> Array:
        images = np.empty((len(rows), *self.decoded[0].shape[1:]), np.uint8)
        origins, start = self.origins[rows], 0
        for number, source in enumerate(self.decoded):
            images[origins == number] = source[rows[origins == number] - start]
            start += len(source)
        return images

    def cells(self, rows: Array) -> Array:
        """One number for each pair of domain and class."""
        cells: Array = self.origins[rows] * len(self.spec.classes) + self.labels[rows]
        return cells

    def within(self, rows: Array, domain: str | None) -> Array:
        return rows if domain is None else rows[self.origins[rows] == self.domains.index(domain)]


def load_pool(experiment: Experiment) -> Pool:
    names, architectures = experiment.data.sources, experiment.model.names
    sources, domains = [CachedSource(name) for name in names], _name_domains(names)
    surveys = [source.survey for source in sources]
    classes, labels, notes = _match_classes(domains, surveys)
    if len(classes) < 2:
        raise InputError(f"{some(names)} has one class; a classifier needs two or more.")
    native = max(survey.native_size for survey in surveys)
    spec = ModelSpec(
        architecture=architectures[0],
        classes=tuple(classes),
        channels=max(survey.channels for survey in surveys),
        image_size=experiment.data.image_size
        or min(default_image_size(name, native) for name in architectures),
    )
    decoded = [source.decoded(spec.image_size, spec.channels) for source in sources]
    digest = hashlib.sha256("".join(one.digest for one in decoded).encode() + labels.tobytes())
    return Pool(
        spec=spec,
        domains=domains,
        train_counts=[survey.train_count for survey in surveys],
        labels=labels,
        origins=np.repeat(np.arange(len(surveys)), [len(survey.labels) for survey in surveys]),
        decoded=[one.images for one in decoded],
        digest=digest.hexdigest(),
        notes=[note for survey in surveys for note in survey.notes] + notes,
    )


def _name_domains(sources: list[str]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [Path(source).parts for source in sources]
    for depth in range(1, max(map(len, paths))):
        if len(set(names := ["/".join(path[-depth:]) for path in paths])) == len(paths):
            return names
    return sources


def _match_classes(domains: list[str], surveys: list[Survey]) -> tuple[list[str], Array, list[str]]:
    """All classes in order of appearance, each example's label among them, and any notes."""
    shown: dict[str, str] = {}
    for name in (name for survey in surveys for name in survey.classes):
        shown.setdefault(class_key(name), name)
    index = {key: label for label, key in enumerate(shown)}
    held = [[class_key(name) for name in survey.classes] for survey in surveys]
    notes = []
    for number, (domain, own) in enumerate(zip(domains, held, strict=True)):
        others = [key for keys in held[:number] + held[number + 1 :] for key in keys]
        if len(set(own)) < len(own):
            twice = next(key for key in own if own.count(key) > 1)
            raise InputError(f"{domain} gives two labels the same name, '{shown[twice]}'.")
        if others and not set(own) & set(others):
            raise InputError(
                f"{domain} shares no class name with the other sources: it has "
                f"{some(shown[key] for key in own)}, and they have "
                f"{some(shown[key] for key in dict.fromkeys(others))}. Classes are matched by name."
            )
        if lacking := sorted(shown.keys() - set(own), key=index.__getitem__):
            notes.append(f"{domain} lacks the classes {some(shown[key] for key in lacking)}.")
    labels = [
        np.array([index[key] for key in own])[survey.labels]
        for own, survey in zip(held, surveys, strict=True)
    ]
    return list(shown.values()), np.concatenate(labels), notes
