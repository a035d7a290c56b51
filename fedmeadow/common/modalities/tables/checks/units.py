"""Whether a column of numbers is in one unit at all sites, and whether a site records it."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from fedmeadow.common.modalities.tables.checks.faults import ENOUGH, Fault, mapping_line
from fedmeadow.common.modalities.tables.checks.scales import Scale
from fedmeadow.common.modalities.tables.spec import Holders
from fedmeadow.common.text import some

_APART = 3.0  # deviations between two means, at which the numbers hardly overlap
_SHIFTED = 4.0  # the same where the spread is alike, as it is for sicker or older patients
_IMPLAUSIBLE = 3.0  # deviations from the usual mean, for a site's constant to be no measurement


def other_units(name: str, holders: Holders) -> Iterator[Fault]:
    """Yield a fault for each site whose numbers are a multiple of the others', or shifted."""
    scales = _varying(holders)
    if len(scales) < 2:
        return
    usual = _usual_site(scales)
    for site, scale in scales.items():
        are_codes = holders[site].codes and holders[usual].codes
        if are_codes and holders[site].codes.keys() & holders[usual].codes.keys():
            continue  # a yes may well be rare at one site, and the rule at another
        is_plain = _is_another_unit(scale, scales[usual])
        is_apart = scale.is_apart_from(scales[usual], _APART)
        is_odd = is_plain or is_apart or scale.is_of_another_size(scales[usual])
        if is_odd and _is_beyond_a_gap(scale, scales[usual], scales):
            text = (
                f"The column '{name}' is on another scale at {site}: {scale}, against "
                f"{scales[usual]} at {usual}."
            )
            if is_plain:
                yield Fault(name, text, conversion_cure(site, name, scale, scales[usual]))
            else:
                yield Fault(name, f"{text} Check its unit.")


def conversion_cure(site: str, name: str, found: Scale, usual: Scale) -> str:
    """Return how to convert a column that is in another unit."""
    line = mapping_line(site, name, found.conversion_to(usual))
    return (
        f"If that is another unit, convert it with {line}, but with the exact numbers in place "
        "of this estimate."
    )


def unrecorded(name: str, holders: Holders) -> Iterator[Fault]:
    """Yield caveats on the sites at which a column is empty, or a measurement never varies."""
    empty = [
        site
        for site, summary in holders.items()
        if not (summary.known or summary.has_rare_values) and summary.missing >= ENOUGH
    ]
    if empty:
        yield Fault(name, f"The column '{name}' is empty at {some(empty)}.")
    for site, value in _constants(holders).items():
        yield Fault(name, f"The column '{name}' is {value:g} throughout at {site}.")


def placeholders(holders: Holders) -> dict[str, float]:
    """Return the sites that write one number for all patients, which no other patient could have.

    That is how a site fills in what it never measured, as with a cholesterol of 0.
    """
    constants = _constants(holders)
    if not constants:
        return {}
    scales = _varying(holders)
    usual = scales[_usual_site(scales)]
    return {
        site: value
        for site, value in constants.items()
        if abs(value - usual.mean) > _IMPLAUSIBLE * usual.deviation
        and _is_beyond_a_gap(Scale(value, 0), usual, scales)
    }


def _is_another_unit(scale: Scale, usual: Scale) -> bool:
    narrow, wide = sorted((scale.deviation, usual.deviation))
    deviations = _APART if wide > 1.4 * narrow else _SHIFTED
    return scale.is_apart_from(usual, deviations) or scale.is_multiple_of(usual)


def _constants(holders: Holders) -> dict[str, float]:
    """Return the one value of each site that has no other, if the column is a measurement."""
    varying = _varying(holders)
    if not varying or holders[_usual_site(varying)].codes:
        return {}
    return {
        site: float(f"{scale.mean:.12g}")
        for site, scale in _scales(holders).items()
        if scale.is_constant and not holders[site].has_rare_values
    }


def _scales(holders: Holders) -> dict[str, Scale]:
    scales = {}
    for site, summary in holders.items():
        if summary.sums and summary.known >= ENOUGH and not summary.categories:
            mean, square = (total / summary.known for total in summary.sums)
            scales[site] = Scale(mean, math.sqrt(max(square - mean**2, 0)), summary.known)
    return scales


def _varying(holders: Holders) -> dict[str, Scale]:
    return {site: scale for site, scale in _scales(holders).items() if not scale.is_constant}


def _usual_site(scales: Mapping[str, Scale]) -> str:
    """Return the site of the middle row, with the sites in the order of their numbers' size."""
    ranked = sorted(scales, key=lambda site: scales[site].size)
    rows = np.cumsum([scales[site].count for site in ranked])
    return ranked[int(np.searchsorted(rows, rows[-1] / 2))]


def _is_beyond_a_gap(odd: Scale, usual: Scale, scales: Mapping[str, Scale]) -> bool:
    """Say whether no chain of sites leads from one to the other, as it does for an altitude."""
    low, high = sorted((odd.mean, usual.mean))
    if high - low < min(odd.deviation, usual.deviation):  # they differ in their spread
        return True
    between = sorted(scale.mean for scale in scales.values() if low < scale.mean < high)
    return bool(np.diff([low, *between, high]).max() > (high - low) / 3)
