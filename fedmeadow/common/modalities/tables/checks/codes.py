"""Whether all sites write a column's categories, or its few numbers, with the same codes."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from scipy.special import bdtr

from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.modalities.rows.cells.spellings import answer_key
from fedmeadow.common.modalities.tables.checks.faults import ENOUGH, Fault, mapping_line
from fedmeadow.common.modalities.tables.encoding import key_of_categories
from fedmeadow.common.modalities.tables.spec import ColumnSummary, Holders
from fedmeadow.common.text import some

_CHANCE = 1e-3  # that a site has no patient of a category that is as common there as elsewhere
_COMMON = 0.1  # of the rows
_MOST_PAIRED = 10


@dataclass(frozen=True)
class Codes:
    """The codes of one column at one place.

    Attributes:
        shares: Each code's share of the rows that have one, by the code as it is written.
        rows: How many rows have one.
        hides_some: Whether codes of a few patients may be there, and not be listed.
        key_of: Returns the spelling by which a code is matched.
    """

    shares: Mapping[str, float]
    rows: int
    hides_some: bool = False
    key_of: Callable[[str], str] = answer_key

    @property
    def keys(self) -> set[str]:
        """The codes, in the spelling by which they are matched."""
        return set(map(self.key_of, self.shares))

    @property
    def commonest_first(self) -> list[str]:
        """The codes as they are written."""
        return sorted(self.shares, key=lambda code: -self.shares[code])

    def lacked_by(self, other: "Codes") -> list[str]:
        """Return the codes that the other lacks, if they are too common for that to be chance."""
        held = other.keys
        unlisted = FLOOR - 1 if other.hides_some else 0
        # A site counts the rows of its rare codes with those of its commonest.
        excess = 2 * FLOOR / self.rows if self.hides_some else 0
        lacked = [
            code
            for code, share in self.shares.items()
            if self.key_of(code) not in held
            and bdtr(unlisted, other.rows, max(share - excess, 0)) < _CHANCE
        ]
        least = 2 * _COMMON if other.hides_some else _COMMON
        return lacked if sum(self.shares[code] for code in lacked) >= least else []


def other_codes(name: str, holders: Holders) -> Iterator[Fault]:
    """Yield a fault for each site that has common codes of its own, and lacks the usual ones."""
    sites = _codes_by_site(holders)
    if len(sites) < 2 or belongs_to_sites(holders):
        return
    rows_with = Counter[str]()
    for codes in sites.values():
        rows_with.update(dict.fromkeys(codes.keys, codes.rows))

    def agreement(site: str) -> tuple[int, int]:
        return sum(rows_with[key] for key in sites[site].keys), sites[site].rows

    usual = max(sites, key=agreement)
    for site, codes in sites.items():
        site_codes = codes.lacked_by(sites[usual])
        lacked = sites[usual].lacked_by(codes)
        both = set(map(codes.key_of, (*site_codes, *lacked)))
        # A site that has them side by side shows that they mean different things.
        if not (site_codes and lacked) or any(both <= other.keys for other in sites.values()):
            continue
        if len(codes.shares) == 1:  # with an input of its own, it works as a mark for a gap
            yield Fault(name, f"The column '{name}' is '{site_codes[0]}' throughout at {site}.")
        else:
            yield Fault(
                name,
                f"The column '{name}' has other codes at {site}: {some(codes.shares)}, against "
                f"{some(sites[usual].shares)} at {usual}.",
                recoding_cure(site, name, codes, sites[usual]),
            )


def belongs_to_sites(holders: Holders) -> bool:
    """Say whether the column describes the sites, as a country or a doctor's name does."""
    sites = [codes.keys for codes in _codes_by_site(holders).values()]
    held = set[str]().union(*sites)
    if 2 * sum(len(keys) == 1 for keys in sites) > len(sites):
        return len(held) > 1 and len(sites) > 1
    return len(sites) > 2 and sum(map(len, sites)) == len(held)


def recoding_cure(site: str, name: str, written: Codes, usual: Codes) -> str:
    """Return the advice to map these codes to the usual ones, with a first guess at the pairs."""
    pairs = _pairs(written.commonest_first, usual.commonest_first)
    return (
        "If they mean the same, say which is which, as in "
        f"{mapping_line(site, name, {'values': pairs})}, but check each pair, which is a guess."
    )


def _pairs(written: Sequence[str], usual: Sequence[str]) -> dict[str, str]:
    """Pair numbers by their order, and words by their spelling or else in the order given."""
    are_numbers = all(re.fullmatch(r"-?\d+", code) for code in (*written, *usual))
    if are_numbers and len(written) == len(usual):  # 1 and 2 for 0 and 1
        pairs = zip(sorted(written, key=int), sorted(usual, key=int), strict=True)
        return {old: new for old, new in pairs if old != new}
    shared = set(map(answer_key, written)) & set(map(answer_key, usual))
    site_codes = [code for code in written if answer_key(code) not in shared][:_MOST_PAIRED]
    lacked = [code for code in usual if answer_key(code) not in shared] or list(usual)
    alike = {code: _spelt_like(code, lacked) for code in site_codes}
    # One pair proves nothing: M is short for mujer as well as for male.
    if len(set(alike.values()) - {""}) == len(site_codes):
        return alike
    return dict(zip(site_codes, lacked, strict=False))


def _spelt_like(code: str, others: Sequence[str]) -> str:
    """Return the longest of the others that is its start or its end, or the reverse; or nothing."""
    for has_part in (str.startswith, str.endswith):
        for other in sorted(others, key=len, reverse=True):
            short, long = sorted((code.casefold(), other.casefold()), key=len)
            if has_part(long, short):
                return other
    return ""


def shares_of_codes(holders: Holders) -> tuple[tuple[str, float], ...]:
    """Return each number's share of the rows, if all clients hold just a few whole numbers."""
    counted = [summary for summary in holders.values() if summary.sums]
    if not all(summary.codes for summary in counted):
        return ()
    rows = Counter[str]()
    for summary in counted:
        rows.update(summary.codes)
    return tuple((code, rows[code] / rows.total()) for code in sorted(rows))


def _codes_by_site(holders: Holders) -> dict[str, Codes]:
    """A site with one number has no codes. It has either one kind of patient, or a placeholder."""
    rows = Counter[bool]()
    for summary in holders.values():
        rows[bool(summary.categories or summary.codes)] += summary.known
    if rows[False] > rows[True]:  # it is a measurement, of which small sites have few values
        return {}
    key_of = key_of_categories(holders)
    return {
        site: _codes_in(summary, key_of)
        for site, summary in holders.items()
        if summary.known >= ENOUGH and (summary.categories or len(summary.codes) > 1)
    }


def _codes_in(summary: ColumnSummary, key_of: Callable[[str], str]) -> Codes:
    counts = summary.categories or summary.codes
    shares = {code: rows / summary.known for code, rows in counts.items()}
    hides_some = summary.has_rare_values or sum(counts.values()) < summary.known
    return Codes(shares, summary.known, hides_some, key_of)
