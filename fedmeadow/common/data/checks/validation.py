"""A source's own validation split. It never decides a site or an image shape.

So a fault in it is no reason to refuse the source: the examples are left out, with a note.
"""

from collections.abc import Sequence

from fedmeadow.common.data.listing import Listing
from fedmeadow.common.names.spelling import class_key, number_key
from fedmeadow.common.tasks.targets import Targets
from fedmeadow.common.text import some

Cells = Sequence[str | None]


def usable_validation(
    listing: Listing, targets: Targets, sites: Cells, groups: Cells, start: int
) -> list[int]:
    """Return the places of the validation examples that can be used. They begin at `start`."""
    places = range(start, len(targets))
    if not places:
        return []
    unknown = targets.unknown()
    known_sites = {class_key(site) for site in set(sites[:start]) if site is not None}
    taken = {_group_key(sites, groups, place) for place in range(start)}
    faults = {
        "of a class that no other split has": {place for place in places if unknown[place]},
        "of a site that no other split has": {
            place
            for place in places
            if known_sites and class_key(sites[place] or "") not in known_sites
        },
        "of a group that is also trained or tested on": {
            place for place in places if _group_key(sites, groups, place) in taken
        },
    }
    reasons = [f"{len(found):,} {fault}" for fault, found in faults.items() if found]
    if reasons:
        listing.notices.note(
            f"Left out of the validation split of {listing.name}: {some(reasons)}."
        )
    return sorted(set(places).difference(*faults.values()))


def number_validation_groups(sites: Cells, groups: Cells, kept: list[int], start: int) -> list[int]:
    """Return each kept example's group, as the row that its first example has in the index."""
    firsts: dict[object, int] = {}
    keys = (_group_key(sites, groups, place) for place in kept)
    return [firsts.setdefault(key, row) for row, key in enumerate(keys, start)]


def _group_key(sites: Cells, groups: Cells, place: int) -> object:
    group = groups[place]
    return place if group is None else (class_key(sites[place] or ""), number_key(group))
