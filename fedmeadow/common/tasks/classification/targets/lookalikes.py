"""Names of classes that may be one class: which are joined, and which only the user can settle."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedmeadow.common.names.class_names import case_may_matter
from fedmeadow.common.names.spelling import bare_key, class_key, misspellings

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
    commonest_first = sorted(zip(names, counts, strict=True), key=lambda pair: -pair[1])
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
