"""A source's own validation split. It never decides a site or an image shape.

So a fault in it is no reason to refuse the source: the examples are left out, with a note.
"""

from collections.abc import Sequence

from fedmeadow.common.data.listing import Listing
from fedmeadow.common.names.spelling import class_key, number_key
from fedmeadow.common.tasks.targets import Targets
from fedmeadow.common.text import some

Cells = Sequence[str | None]


def number_validation(
    listing: Listing, targets: Targets, sites: Cells, groups: Cells, start: int
) -> dict[int, int]:
    """Return each usable validation example's group, by its place. The places begin at `start`.

    A group's number is the row that its first example has in the index.
    """
    places = range(start, len(targets))
    if not places:
        return {}
    unknown = targets.unknown()
    known_sites = {class_key(site) for site in set(sites[:start]) if site is not None}
    keys = [
        place if group is None else (class_key(sites[place] or ""), number_key(group))
        for place, group in enumerate(groups)
    ]
    taken = set(keys[:start])
    faults = {
        "of a class that no other split has": {place for place in places if unknown[place]},
        "of a site that no other split has": {
            place
            for place in places
            if known_sites and class_key(sites[place] or "") not in known_sites
        },
        "of a group that is also trained or tested on": {
            place for place in places if keys[place] in taken
        },
    }
    reasons = [f"{len(found):,} {fault}" for fault, found in faults.items() if found]
    if reasons:
        listing.notices.note(
            f"Left out of the validation split of {listing.name}: {some(reasons)}."
        )
    kept = sorted(set(places).difference(*faults.values()))
    firsts: dict[object, int] = {}
    return {place: firsts.setdefault(keys[place], row) for row, place in enumerate(kept, start)}
