"""Among whom a client hides in a secure sum, and how many of them must finish."""

from collections.abc import Collection

from fedmeadow.common.errors import InputError
from fedmeadow.common.seeds import seeds_by_name

FEWEST = 2
NEIGHBOURS = 15  # of a simulated client, with itself


def majority(group: int) -> int:
    """With fewer, two halves of a group could each give up one of a client's two secrets."""
    return max(group // 2 + 1, FEWEST)


def threshold_for(cohort: int, asked: int, real: bool) -> int:
    """`asked` is `privacy.threshold`."""
    return max(majority(_group_size(cohort, asked, real)), asked)


def check_cohort(user: str, cohort: int, asked: int = 0) -> None:
    if cohort < FEWEST:
        raise InputError(
            f"{user} needs {FEWEST} or more clients, and has {cohort}. One client "
            "has nobody to hide among."
        )
    if cohort < asked:
        raise InputError(f"{user} has {cohort:,} clients, and privacy.threshold is {asked:,}.")


def groups_for(cohort: Collection[str], asked: int, real: bool) -> dict[str, list[str]]:
    """Each client's group. In a large simulation those are its neighbours on a shuffled ring."""
    if (size := _group_size(len(cohort), asked, real)) == len(cohort):
        return dict.fromkeys(cohort, sorted(cohort))
    ring, steps = sorted(cohort, key=seeds_by_name(0, "ring")), range(-(size // 2), size // 2 + 1)
    return {
        name: sorted(ring[(place + step) % len(ring)] for step in steps)
        for place, name in enumerate(ring)
    }


def _group_size(cohort: int, asked: int, real: bool) -> int:
    """A site could not tell whether the server had made up its neighbourhood, so it has none."""
    return cohort if real or asked else min(cohort, NEIGHBOURS)
