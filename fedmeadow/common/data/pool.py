"""One or more sources as one table of examples, with one image shape and one list of classes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config import Experiment
from fedmeadow.common.data.cache import CachedSource
from fedmeadow.common.data.classes import agree_on_classes
from fedmeadow.common.data.source import class_key
from fedmeadow.common.models.spec import ModelSpec, choose_image_size


@dataclass(frozen=True)
class Pool:
    spec: ModelSpec
    domains: list[str]  # one a source
    train_counts: list[int]  # a source's rows begin with this many training examples
    tested: list[bool]  # whether a source has a test split of its own
    native_size: int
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


def load_pool(experiment: Experiment, spec: ModelSpec | None = None) -> Pool:
    """With `spec`, in the classes and the image shape that were agreed."""
    names, architectures = experiment.data.sources, experiment.model.names
    sources, domains = [CachedSource(name) for name in names], _name_domains(names)
    surveys = [source.survey for source in sources]
    held = {domain: survey.classes for domain, survey in zip(domains, surveys, strict=True)}
    listed = spec.classes if spec else experiment.data.classes
    classes, notes = agree_on_classes(held, listed, natural=False)
    index = {class_key(name): label for label, name in enumerate(classes)}
    labels = np.concatenate(
        [np.array([index[class_key(name)] for name in s.classes])[s.labels] for s in surveys]
    )
    native = max(survey.native_size for survey in surveys)
    spec = spec or ModelSpec(
        architecture=architectures[0],
        classes=tuple(classes),
        channels=max(survey.channels for survey in surveys),
        image_size=experiment.data.image_size or choose_image_size(architectures, native),
    )
    decoded = [source.decoded(spec.image_size, spec.channels) for source in sources]
    digest = hashlib.sha256("".join(one.digest for one in decoded).encode() + labels.tobytes())
    return Pool(
        spec=spec,
        domains=domains,
        train_counts=[survey.train_count for survey in surveys],
        tested=[survey.has_test for survey in surveys],
        native_size=native,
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
