"""One or more sources as one table of examples, of one kind and with one list of classes."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.labels.packed import unpacked
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.data.survey import Survey
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.classes import (
    agree_on_classes,
    agree_on_task,
    check_sites_spelling,
)
from fedmeadow.common.federation.sites import classes_by_site, list_sites, number_sites
from fedmeadow.common.modalities.kinds import kind_of, one_kind
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.modalities.sources import (
    DiskFullError,
    InputSource,
    PooledInputs,
    Portion,
    StoredInputs,
)
from fedmeadow.common.modalities.spec import InputReport
from fedmeadow.common.models.spec import ModelSpec, choose_spec, task_of
from fedmeadow.common.names.renaming import unmatched
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some


@dataclass(frozen=True)
class Span:
    """One source's rows: its training examples, then its test split."""

    start: int
    stop: int
    train_count: int
    tested: bool  # whether it has a test split of its own
    decoded: StoredInputs
    names: Callable[[], list[str]] = list  # of its examples; it reads the source again


@dataclass(frozen=True)
class Pool:
    spec: ModelSpec
    domains: list[str]
    sites: list[str]  # under the scheme `column`; otherwise none
    spans: list[Span]
    forms: list[InputReport]  # by source
    labels: Array
    # By row, as numbers: its domain, its site, and its group. A row without a group is its own.
    origins: Array
    homes: Array
    groups: Array
    digest: str  # of the pixels and the labels; stored runs resume against its value
    arrangement: str  # a digest of the splits, the class names and the sites
    notes: list[str]
    # The sources' own validation splits. Their rows follow all others, and are in neither digest.
    validation_spans: list[Span] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)  # where the labels came from

    @property
    def is_grouped(self) -> bool:
        return len(np.unique(self.groups)) < len(self.groups)

    @property
    def validation(self) -> Array:
        return np.arange(self.spans[-1].stop, len(self.labels))

    def example_names(self) -> list[str]:
        """By row. Empty if the sources have changed since they were read."""
        names = [name for span in self.spans + self.validation_spans for name in span.names()]
        return names if len(names) == len(self.labels) else []

    def inputs(self, rows: Array) -> Array:
        """As the spec's kind stores them. Only texts differ in width, and are padded."""
        spans = self.spans + self.validation_spans
        blanks = (span.decoded.take(rows[:0], self.spec.inputs) for span in self.spans)
        widest = max(blanks, key=lambda blank: blank.shape)
        inputs = np.zeros((len(rows), *widest.shape[1:]), widest.dtype)
        places = np.searchsorted([span.stop for span in spans], rows, side="right")
        for place in np.unique(places):
            span = spans[place]
            own = places == place
            taken = span.decoded.take(rows[own] - span.start, self.spec.inputs)
            inputs[own, : taken.shape[1]] = taken
        return inputs

    @property
    def pooled(self) -> PooledInputs[Any]:
        """Its inputs, for their modality to check and describe."""
        return self.spec.modality.pooled_type()(
            spec=self.spec.inputs,
            forms=self.forms,
            portions=[Portion(span.decoded, span.start, span.stop) for span in self.spans],
            validation=[
                Portion(span.decoded, span.start, span.stop) for span in self.validation_spans
            ],
            read=self.inputs,
            groups=self.groups,
            homes=self.homes,
            sites=self.sites,
        )

    @cached_property
    def strata(self) -> Array:
        """By row, the number that splits and partitions go by."""
        task = task_of(self.spec)
        strata = np.zeros(len(self.labels), int)
        for home in np.unique(self.homes):  # each by itself, as a real site would
            strata[self.homes == home] = task.strata(self.labels[self.homes == home])
        return strata

    def cells(self, rows: Array) -> Array:
        """One number for each pair of domain and class."""
        cells: Array = self.origins[rows] * len(self.spec.cells) + self.strata[rows]
        return cells

    def within(self, rows: Array, domain: str | None) -> Array:
        return rows if domain is None else rows[self.origins[rows] == self.domains.index(domain)]


def load_pool(experiment: Experiment, spec: ModelSpec | None = None, whole: bool = True) -> Pool:
    """With `spec`, in the classes and the form of the inputs that were agreed.

    Unless it is the `whole` federation's data, it may lack a class that is to be renamed.
    """
    data = experiment.data
    names = experiment.data.sources
    listed = spec.classes if spec else data.classes
    reading = Reading(data.changed(classes=list(listed)), experiment.format == 1)
    by_site = experiment.partition.scheme == "column"
    notes = list[str]()
    if by_site:
        names, notes = list_sites(names, reading)
    opened = [open_source(name, reading, spec) for name in names]
    kind = one_kind({name: source.kind for name, source in zip(names, opened, strict=True)})
    stems = [source.title for source in opened]
    titles = _name_sources(stems if len(set(stems)) == len(names) > 1 else names)
    sources = dict(zip(titles, opened, strict=True))
    surveys = {title: source.survey for title, source in sources.items()}
    several = agree_on_task({title: survey.several for title, survey in surveys.items()})
    found = [name for source in sources.values() for name in source.as_found.classes]
    for sentence in unmatched(found, data.rename):
        if whole and not spec:
            raise InputError(sentence)
        notes.append(sentence)
    if not listed:
        _check_holds_classes(surveys)
        check_sites_spelling(classes_by_site(surveys) if by_site else {})
    held = {title: survey.classes for title, survey in surveys.items()}
    classes, lacks = agree_on_classes(held, listed, natural=by_site)
    index = {class_key(name): label for label, name in enumerate(classes)}

    def agreed(survey: Survey, labels: list[int]) -> Array:
        return unpacked(
            labels, several, [index[class_key(n)] for n in survey.classes], len(classes)
        )

    labels = np.concatenate([agreed(survey, survey.labels) for survey in surveys.values()])
    forms = {title: source.form for title, source in sources.items()}
    spec = spec or choose_spec(experiment, classes, kind, forms, several)
    losses = Notices()
    spec.inputs.note_losses(forms.values(), losses)
    notes += losses.texts()
    spans = list[Span]()
    groups = []
    digest = hashlib.sha256()
    for source in sources.values():
        survey = source.survey
        decoded = source.stored(spec.inputs)
        start = spans[-1].stop if spans else 0
        size = len(survey.labels)
        spans.append(
            Span(start, start + size, survey.train_count, survey.has_test, decoded, source.namer())
        )
        groups.append(start + (np.array(survey.groups) if survey.groups else np.arange(size)))
        digest.update(decoded.digest.encode())
        if survey.sites or survey.groups:
            digest.update(repr((survey.sites, survey.groups, survey.train_count)).encode())
        notes += survey.notes + decoded.notes
        if survey.sites and not by_site and len(set(survey.sites)) > 1:
            notes.append('The sites in the data are used only with partition.scheme = "column".')
    digest.update(labels.tobytes())
    origins = np.repeat(np.arange(len(spans)), [span.stop - span.start for span in spans])
    sites, homes, doubts = number_sites(surveys) if by_site else ([], np.zeros_like(origins), [])
    pool = Pool(
        spec=spec,
        domains=["all"] if by_site else list(surveys),
        sites=sites,
        spans=spans,
        forms=list(forms.values()),
        labels=labels,
        origins=np.zeros_like(origins) if by_site else origins,
        homes=homes,
        groups=np.concatenate(groups),
        digest=digest.hexdigest(),
        arrangement=_digest_arrangement(spans, classes, sites, homes),
        notes=notes + doubts + lacks,
        bases=list(dict.fromkeys(survey.basis for survey in surveys.values() if survey.basis)),
    )
    for number, (title, source) in enumerate(sources.items()):
        if source.survey.validation.labels:
            own = agreed(source.survey, source.survey.validation.labels)
            pool = _with_validation(pool, title, source, own, 0 if by_site else number)
    return pool


def open_source(name: str, reading: Reading, spec: ModelSpec | None) -> InputSource:
    """Open a labelled source. A model that is given settles what the data alone may not show."""
    if spec is None:
        return modality_named(kind_of(name, reading)).open(name, reading)
    reading = replace(reading, data=spec.inputs.reading(reading.data))
    source = spec.modality.open(name, reading)
    if source.as_found.several == spec.multi_label:
        return source
    if not spec.multi_label:
        raise InputError(f"{name} has several labels an example, and the model answers with one.")
    return spec.modality.open(name, replace(reading, data=reading.data.changed(task="multi-label")))


def _with_validation(
    pool: Pool, title: str, source: InputSource, labels: Array, origin: int
) -> Pool:
    """`labels` are those of the source's validation examples, in the pool's numbering."""
    held = source.survey.validation
    start = len(pool.labels)
    try:
        decoded = source.stored(pool.spec.inputs, validation=True)
    except DiskFullError:
        raise
    except InputError as error:
        return replace(pool, notes=[*pool.notes, f"The validation split is left out. {error}"])
    count = len(held.labels)
    sites = {class_key(site): n for n, site in enumerate(pool.sites)}
    homes = [sites[class_key(site)] if sites else 0 for site in held.sites or [title] * count]
    return replace(
        pool,
        validation_spans=[
            *pool.validation_spans,
            Span(start, start + count, 0, False, decoded, source.namer(True)),
        ],
        labels=np.concatenate([pool.labels, labels]),
        origins=np.concatenate([pool.origins, np.full(count, origin)]),
        homes=np.concatenate([pool.homes, homes]),
        groups=np.concatenate([pool.groups, start + np.array(held.groups)]),
        notes=pool.notes + decoded.notes,
    )


def _digest_arrangement(
    spans: list[Span], classes: list[str], sites: list[str], homes: Array
) -> str:
    splits = [(span.stop - span.start, span.train_count, span.tested) for span in spans]
    return hashlib.sha256(json.dumps([splits, classes, sites, homes.tolist()]).encode()).hexdigest()


def _check_holds_classes(surveys: dict[str, Survey]) -> None:
    for title, survey in surveys.items():
        if survey.inner_names:
            raise InputError(
                f"The folders in {title} look like sites, since several hold "
                f'{some(survey.inner_names)}. If so, set partition.scheme = "column". If '
                f"{some(survey.classes)} are the classes, list them in data.classes."
            )


def _name_sources(sources: list[str]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [Path(source).parts for source in sources]
    for depth in range(1, max(map(len, paths))):
        names = ["/".join(path[-depth:]) for path in paths]
        if len(set(names)) == len(paths):
            return names
    return sources
