"""What classes and findings share: names, which are renamed and matched across their holders."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import ClassVar, Self

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.cells import index_classes
from fedmeadow.common.names.class_names import case_may_matter, new_names
from fedmeadow.common.names.spelling import (
    bare_key,
    class_key,
    misspellings,
    note_merged,
    note_missing,
    number_key,
    tidy_name,
)
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.classification.targets.lookalikes import (
    case_twins,
    slips,
    without_full_stops,
)
from fedmeadow.common.tasks.labels import Labels
from fedmeadow.common.tasks.targets import MOST_OUTPUTS, Targets
from fedmeadow.common.text import some

_MOST_COMPARED = 200  # of each holder's unshared names, against those it lacks
_MEND = "Rename them with data.rename, or list all of them in data.classes."

Held = Mapping[str, Sequence[str]]  # the names at each source or site


class NamedTargets(Targets):
    """Targets whose names come from the data, and are matched whatever their case or order."""

    has_classes = True
    plural: ClassVar[str]

    @abstractmethod
    def renumbered(self, places: Sequence[int], names: list[str]) -> Self:
        """Return the targets with each name moved to its place among `names`. Some may merge."""

    def settled(self, origin: str, data: Data, notices: Notices) -> Self:
        """Rename them, join names that differ by a full stop, and doubt others that look alike."""
        renamed = new_names(self.names, data.rename, any_case=data.as_0_3)
        if data.as_0_3:
            return self._named(renamed)
        listed = set(map(class_key, data.classes))
        joined = []
        for name, plain in zip(renamed, without_full_stops(renamed), strict=True):
            if plain != name and class_key(name) not in listed:
                notices.note(f"In {origin}, the label '{name}' is read as '{plain}'.")
                name = plain
            joined.append(name)
        for name, twin in case_twins(joined):
            notices.doubt(
                f"{origin} has the labels '{name}' and '{twin}'. Give one a name of its own, as in "
                f"{_rename(twin, f'other {twin}')}, or join them with {_rename(twin, name)}."
            )
        targets = self._named(joined)
        for usual, slip in slips(targets.names, targets.counts().tolist()):
            notices.doubt(
                f"{origin} has the labels '{usual}' and '{slip}'. If they are one, set "
                f"{_rename(slip, usual)}. Otherwise list all of them in data.classes.",
                settled_by="data.classes",
            )
        return targets

    def _named(self, renamed: Sequence[str]) -> Self:
        """Return the targets under these names, of which equal ones merge."""
        if renamed == self.names and not any(case_twins(renamed)):
            return self
        names, places = index_classes(renamed)
        return self.renumbered([places[name] for name in renamed], names)

    def check_split(self, origin: str, tested: Self, notices: Notices) -> None:
        trained = list(compress(self.names, self.counts()))
        scored = list(compress(self.names, tested.counts()))
        if min(len(trained), len(scored)) > 1 and set(trained).isdisjoint(scored):
            notices.doubt(
                f"{origin} is trained on {some(trained)}, and tested only on {some(scored)}. "
                "Match them with data.rename.",
                settled_by="data.classes",
            )

    @classmethod
    def agree(cls, held: Held, listed: Sequence[str], sort: bool, notices: Notices) -> list[str]:
        """Unless they are listed, they are all that occur, in the order of their appearance."""
        keys = {holder: list(map(class_key, names)) for holder, names in held.items()}
        shown: dict[str, str] = {}
        for name in listed or (name for names in held.values() for name in names):
            shown.setdefault(class_key(name), name)
        check_class_count("The federation", len(shown))
        if not listed:
            _check_numbers(held)
            if sort and len(set(map(tuple, keys.values()))) > 1:
                shown = {class_key(name): name for name in index_classes(shown.values())[0]}
        holders = Counter(key for holder_keys in keys.values() for key in set(holder_keys))
        for holder, holder_keys in keys.items():
            _check_known(holder, held[holder], shown)
            present = set(holder_keys)
            lacking = [key for key in shown if key not in present]
            if len(keys) > 1 and not listed:
                alone = [key for key in holder_keys if holders[key] == 1]
                if alone == holder_keys:
                    raise InputError(
                        f"{holder} shares no class name with the others: it has "
                        f"{some(shown[key] for key in alone)}, and they have "
                        f"{some(shown[key] for key in lacking)}. {_MEND}"
                    )
                _check_spelling(holder, alone, lacking, shown)
            if lacking:
                notices.note(f"{holder} lacks the classes {some(shown[key] for key in lacking)}.")
        if not listed:
            _note_odd_names(held, shown, notices)
        return list(shown.values())

    @classmethod
    def check_names(cls, holder: str, names: Sequence[str]) -> None:
        if len(names) < 2:
            raise InputError(f"{holder} has one class; a classifier needs two or more.")

    def among(self, names: Sequence[str]) -> Self:
        return self.renumbered(places_among(self.names, names), list(names))

    def overview(self, tested: Self) -> dict[str, str]:
        counts = zip(self.names, self.counts(), tested.counts(), strict=True)
        by_name = (f"{name} ({train:,}/{test:,})" for name, train, test in counts)
        listed = f"{len(self.names):,}, training/test: {some(by_name, 10)}"
        return {self.plural.capitalize(): listed}


def index_names(
    labels: Labels, kind: str, spellings: Iterable[str], notices: Notices
) -> tuple[list[str], dict[str, int]]:
    """Return the distinct names in natural order, and each spelling's place among them.

    Spellings whose case may matter stay apart until `settled` knows what the user has said.
    """
    names, places = index_classes(spellings)
    merged = []
    for spelling, place in list(places.items()):
        name = tidy_name(spelling)
        if case_may_matter(name, names[place]):
            if name not in names:
                names.append(name)
            places[spelling] = names.index(name)
        else:
            merged.append(spelling)
    note_merged(labels.origin, kind, merged, notices)
    return names, places


def _rename(old: str, new: str) -> str:
    old, new = (json.dumps(name, ensure_ascii=False) for name in (old, new))
    return f"data.rename = {{ {old} = {new} }}"


def places_among(held: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the place of each name that is `held` among the agreed `names`."""
    places = {class_key(name): place for place, name in enumerate(names)}
    # A name that is not among them is refused beforehand, unless no example has it.
    return [places.get(class_key(name), 0) for name in held]


def check_class_count(holder: Path | str, count: int) -> None:
    """Refuse more classes than a model may have."""
    if count > MOST_OUTPUTS:
        raise InputError(f"{holder} has {count:,} classes. The limit is {MOST_OUTPUTS:,}.")


def check_sites_spelling(held: Held) -> None:
    """Refuse a misspelt class at a site within a source. Such sites need share no class."""
    shown = {class_key(name): name for names in held.values() for name in names}
    keys = {site: set(map(class_key, names)) for site, names in held.items()}
    holders = Counter(key for site_keys in keys.values() for key in site_keys)
    for site, site_keys in keys.items():
        alone = sorted(key for key in site_keys if holders[key] == 1)
        if alone:
            _check_spelling(site, alone, [key for key in shown if key not in site_keys], shown)


def _check_known(holder: str, names: Sequence[str], shown: Mapping[str, str]) -> None:
    twice = [key for key, count in Counter(map(class_key, names)).items() if count > 1]
    if twice:
        raise InputError(f"{holder} gives two labels the same name, '{twice[0]}'.")
    unknown = [name for name in names if class_key(name) not in shown]
    if unknown:
        raise InputError(
            f"{holder} has the class '{unknown[0]}', which is not among the agreed classes. "
            + suggest(unknown[0], shown.values())
        )


def _check_numbers(held: Held) -> None:
    firsts: dict[str, tuple[str, str]] = {}
    for holder, names in held.items():
        for name in names:
            first_holder, first = firsts.setdefault(number_key(name), (holder, name))
            if class_key(first) != class_key(name):
                also = "also" if first_holder == holder else f"{holder} has"
                raise InputError(
                    f"{first_holder} has the class '{first}', and {also} '{name}': one number, "
                    f"written in two ways. {_MEND}"
                )


def _check_spelling(
    holder: str, alone: list[str], lacking: list[str], shown: Mapping[str, str]
) -> None:
    """Refuse a class that the holder has `alone`, if it is spelt nearly as one that it lacks."""
    for key in alone[:_MOST_COMPARED]:
        near = [other for other in lacking[:_MOST_COMPARED] if bare_key(other) == bare_key(key)]
        near += misspellings(key, lacking[:_MOST_COMPARED])
        if near:
            raise InputError(
                f"{holder} alone has the class '{shown[key]}', and lacks the others' "
                f"'{shown[near[0]]}'. {_MEND}"
            )


def _note_odd_names(held: Held, shown: Mapping[str, str], notices: Notices) -> None:
    written = (name for names in held.values() for name in names)
    note_merged("the data", "class", written, notices)
    keys = list(shown)[:_MOST_COMPARED]
    alike = [
        f"'{shown[near]}' and '{shown[key]}'"
        for place, key in enumerate(keys)
        for near in misspellings(key, keys[:place])
    ]
    if alike:
        notices.note(
            f"These classes have nearly the same name: {some(alike, separator='; ')}. If that is "
            "a slip, rename one."
        )
    note_missing("the data", "class", shown.values(), notices)
