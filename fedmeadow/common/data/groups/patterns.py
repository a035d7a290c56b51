"""Groups that are a part of an id or of a path: `data.group-pattern`, and the patterns to try."""

import re
from collections.abc import Iterator, Sequence

_GAP = "[-_. /]"
_WORD = "[^-_. /]+"
_DEEPEST = 4  # words or folders, from either end


def part_of(text: str, pattern: re.Pattern[str]) -> str:
    """Return what the pattern's brackets find, or else all that it finds, or else nothing."""
    found = pattern.search(text)
    if not found:
        return ""
    return " ".join(filter(None, found.groups())) or found[0]


def part_of_path(path: str, pattern: re.Pattern[str]) -> str:
    """Do as `part_of`. A pattern that does not fit the whole path may be meant for the name."""
    return part_of(path, pattern) or part_of(path.rpartition("/")[2], pattern)


def id_patterns(ids: Sequence[str]) -> Iterator[str]:
    """Yield patterns for the parts that these ids have, the plainest first."""
    return _name_patterns(ids, "^", "")


def path_patterns(paths: Sequence[str]) -> Iterator[str]:
    """Yield patterns for each folder of these paths, and for the parts of their files' names."""
    for depth in range(min(max(path.count("/") for path in paths), _DEEPEST)):
        yield f"([^/]+){'/[^/]+' * (depth + 1)}$"
    names = [path.rpartition("/")[2] for path in paths]
    yield from _name_patterns(names, "(?:^|/)", "[^/]*$")


def _name_patterns(names: Sequence[str], start: str, end: str) -> Iterator[str]:
    """Yield each of the first words, all but the last words, and all up to the first number."""
    gaps = min(max(len(re.findall(f"{_GAP}+", name)) for name in names), _DEEPEST + 1)
    if gaps:
        yield f"{start}({_WORD}){end}"
    for count in range(1, gaps + 1):
        yield f"{start}([^/]+)(?:{_GAP}{_WORD}){{{count}}}$"
    for count in range(1, gaps + 1):
        yield f"{start}(?:{_WORD}[-_. ]+){{{count}}}({_WORD}){end}"
    yield f"{start}([^0-9/]*[0-9]+){end}"
