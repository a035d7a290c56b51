"""Image files with what folders and tables say of each, and the source that they make."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.images import dicom
from fedmeadow.common.data.labels.several import Targets, read_findings
from fedmeadow.common.data.labels.validation import labels_among
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.data.source import Source, Split, index_classes
from fedmeadow.common.names.spelling import note_merged


@dataclass(frozen=True)
class Entry:
    origin: str  # for messages
    file: Path
    cells: dict[str, str]  # by meaning; a split is "train", "test" or "val"
    marks: list[int] = field(default_factory=list)  # in place of a label: 0 or 1 for each finding
    more_labels: list[str] = field(default_factory=list)  # from its later rows

    @property
    def target(self) -> object:
        if self.more_labels:
            return (self.cells["label"], *self.more_labels)
        return self.marks or self.cells["label"]

    @property
    def split(self) -> str:
        return self.cells.get("split", "train")


@dataclass
class Listing:
    """The rest is as in `Source`."""

    entries: list[Entry]
    basis: str
    tables: list[Path] = field(default_factory=list)  # that were used
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    class_doubts: list[str] = field(default_factory=list)
    inner_names: tuple[str, ...] = ()
    findings: list[str] = field(default_factory=list)  # of the entries' marks


def make_source(origin: Path, listing: Listing, reading: Reading) -> Source:
    entries = listing.entries
    basis = listing.basis
    if not any("group" in entry.cells for entry in entries) and reading.column("group") != NONE:
        patients = dicom.patients([entry.file for entry in entries])
        for entry, patient in zip(entries, patients, strict=False):
            entry.cells["group"] = patient
        basis += ", and groups from the patients in the DICOM headers" * bool(patients)
    train, test, held = ([e for e in entries if e.split == s] for s in ("train", "test", "val"))
    if reading.column("split") == NONE:
        train = entries
        test = []
        held = []
    if not test:
        test = held
        held = []
    splits = [[entry.target for entry in own] for own in (train, test, held)]
    targets = read_findings(origin, splits, listing.findings, reading)
    targets = targets or _one_label_each(origin, train, test, held)
    made = list(map(_split, (train, test, held), targets.labels))
    return Source(
        targets.classes,
        made[0],
        made[1] if test else None,
        (*listing.notes, *targets.notes),
        listing.inner_names,
        validation=made[2] if held else None,
        basis=basis,
        doubts=tuple(listing.doubts),
        class_doubts=tuple(listing.class_doubts),
    )


def _one_label_each(
    origin: Path, train: list[Entry], test: list[Entry], held: list[Entry]
) -> Targets:
    classes, index = index_classes(entry.cells["label"] for entry in train + test)
    labels = [np.array([index[e.cells["label"]] for e in own], int) for own in (train, test)]
    labels.append(labels_among(classes, (entry.cells["label"] for entry in held)))
    return Targets(classes, labels, note_merged(origin, "class", index))


def _split(entries: list[Entry], labels: Array) -> Split:
    sites, groups = ([e.cells[m] for e in entries if m in e.cells] for m in ("site", "group"))
    return Split(labels, lambda: ((entry.origin, entry.file) for entry in entries), sites, groups)
