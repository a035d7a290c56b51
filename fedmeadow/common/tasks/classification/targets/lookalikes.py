"""Names of classes that may be one class: which are joined, and which only the user can settle."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fedmeadow.common.names.class_names import case_may_matter
from fedmeadow.common.names.spelling import bare_key, class_key, misspellings
from fedmeadow.common.text import some

_MOST_COMPARED = 200
_STRAY_EXAMPLES = 2  # a name with no more is a slip, if one like it is `_TIMES_AS_COMMON`
_TIMES_AS_COMMON = 20


def without_full_stops(names: Sequence[str]) -> list[str]:
    """Return the names, less the full stop of any that also occurs without one."""
    by_key = {class_key(name): name for name in names}
    return [
        by_key.get(class_key(name.rstrip(".")), name) if name.endswith(".") else name
        for name in names
    ]


def case_twins(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that only their case tells apart, where that may be meant."""
    by_key = defaultdict[str, list[str]](list)
    for name in dict.fromkeys(names):
        for other in by_key[class_key(name)]:
            if case_may_matter(other, name):
                yield other, name
        by_key[class_key(name)].append(name)


def slips(names: Sequence[str], counts: Sequence[int]) -> Iterator[tuple[str, str]]:
    """Yield each name that seems to be another one mistyped, after that other one."""
    commonest_first = sorted(
        zip(names, counts, strict=True), key=lambda pair: (-pair[1], len(pair[0]))
    )
    firsts: dict[str, str] = {}
    for name, _ in commonest_first:
        usual = firsts.setdefault(bare_key(name), name)
        if usual != name:
            yield usual, name
    common = {
        class_key(name): name
        for name, count in commonest_first[:_MOST_COMPARED]
        if count >= _TIMES_AS_COMMON * _STRAY_EXAMPLES
    }
    strays = [name for name, count in commonest_first if 0 < count <= _STRAY_EXAMPLES]
    for name in strays[:_MOST_COMPARED]:
        for near in misspellings(class_key(name), list(common)):
            yield common[near], name


def other_numbering(held: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield a sentence if some sites count the classes from 1, or write -1, where others have 0."""
    by_names = defaultdict[frozenset[str], list[str]](list)
    for site, names in held.items():
        by_names[frozenset(names)].append(site)
    count = max(map(len, by_names), default=0)
    from_zero = [str(number) for number in range(count)]
    usual = by_names.get(frozenset(from_zero))
    if count < 2 or not usual:
        return
    for written in ([*from_zero[1:], str(count)], ["-1", *from_zero[1:]]):
        sites = by_names.get(frozenset(written))
        if sites:
            pairs = zip(written, from_zero, strict=True)
            values = ", ".join(f"{old} = {new}" for old, new in pairs)
            site = json.dumps(sites[0], ensure_ascii=False)
            yield (
                f"The labels are {some(written)} at {some(sites)}, and {some(from_zero)} at "
                f"{some(usual)}. If they mean the same, renumber them: in a table with "
                f'data.mapping = [{{ site = {site}, column = "label", values = {{ {values} }} }}] '
                "for the label's column, or at a real site with data.rename. Otherwise list all "
                "of them in data.classes."
            )
