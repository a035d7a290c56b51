"""The disagreements that show in the totals, and so also under secure sums."""

import json
from collections.abc import Callable, Iterator

from fedmeadow.common.arrays import Array
from fedmeadow.common.cohort.figures import Cohort, Marks
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.modalities.rows.cells.spellings import CategoryFinder
from fedmeadow.common.names.spelling import column_key, misspellings
from fedmeadow.common.text import some


def absent_or_unlike(cohort: Cohort) -> Iterator[str]:
    """Yield a sentence on each column that some site lacks, or holds as another type."""
    variables = cohort.outline.variables
    partly_held = {
        column_key(variable.name): variable.name
        for variable, figures in zip(variables, cohort.overall.figures, strict=True)
        if figures.marks.lacking
    }
    for place, variable in enumerate(variables):
        name = variable.name
        marks = cohort.overall.figures[place].marks
        if marks.lacking:
            near = misspellings(column_key(name), sorted(partly_held.keys() - {column_key(name)}))
            heading = partly_held[near[0]] if near else "ITS HEADING"
            sites = _sites(cohort, place, lambda marks: marks.lacking)
            yield (
                f"The column '{name}' is lacking at {_in_words(cohort, sites, marks.lacking)}. If "
                f"it has another heading there, set {_mapping(sites, name, 'heading', heading)}. "
                "Otherwise list it in data.drop-columns, or set data.strict = false to read it as "
                "missing there."
            )
        if len(variable.units) > 1:
            units = some(unit or "none" for unit in variable.units)
            yield (
                f"The sites write the column '{name}' with different units: {units}. Add "
                f"{{ name = {_quoted(name)}, unit = {_quoted(variable.unit)} }} to data.columns, "
                "which converts metric units. Convert any other with data.mapping."
            )
        if marks.other_type:
            sites = _sites(cohort, place, lambda marks: marks.other_type)
            yield (
                f"The column '{name}' holds text at {_in_words(cohort, sites, marks.other_type)}, "
                "and numbers at the others. Say which number each text stands for, as in "
                f"{_mapping(sites, name, 'values', None)}, or list it in data.drop-columns."
            )


def never_varying(cohort: Cohort, data: Data) -> Iterator[str]:
    """Yield a sentence on each measurement that has one value throughout at only some sites."""
    stated = data.stated()
    for place, variable in enumerate(cohort.outline.variables):
        figures = cohort.overall.figures[place]
        entry = stated.get(column_key(variable.name))
        count = figures.marks.constant
        if not 0 < count < cohort.overall.size.sites or (entry and (entry.differs or entry.real)):
            continue
        sites = _sites(cohort, place, lambda marks: marks.constant)
        value = f"{cohort.sites[sites[0]].figures[place].moments.mean:g}" if sites else "VALUE"
        yield (
            f"The column '{variable.name}' has one value throughout at "
            f"{_in_words(cohort, sites, count)}, and the figures here include it. If it stands "
            f"for a value that was not measured, set data.columns = "
            f"[{{ name = {_quoted(variable.name)}, missing = [{value}] }}]."
        )


def unlike_declared(cohort: Cohort, data: Data) -> Iterator[str]:
    """Yield a sentence on each column whose figures do not fit its entry in `data.columns`."""
    stated = data.stated()
    accounts = cohort.sites or {"all sites together": cohort.overall}
    for place, variable in enumerate(cohort.outline.variables):
        entry = stated.get(column_key(variable.name))
        if not entry or variable.is_target:
            continue
        finder = CategoryFinder(entry.categories, answers=True, as_0_3=False)
        unknown = [value for value in variable.values if finder.place_of(value) is None]
        if entry.categories and unknown:
            yield (
                f"The column '{variable.name}' has categories that data.columns does not list: "
                f"{some(unknown)}. List them, or recode them with data.mapping."
            )
        if entry.range:
            low, high = entry.range
            moments = {site: account.figures[place].moments for site, account in accounts.items()}
            means = {site: sums.mean for site, sums in moments.items() if sums.is_known}
            outside = [site for site, mean in means.items() if not low <= mean <= high]
            if outside:
                yield (
                    f"The mean of '{variable.name}' is outside its range in data.columns, at "
                    f"{some(outside)}. Widen the range, or convert its unit with data.mapping."
                )


def differing_in_secret(cohort: Cohort, sites: Array) -> Iterator[str]:
    """Yield a sentence on each column in which so many `sites` have found themselves to differ."""
    for variable, count in zip(cohort.outline.variables, sites.tolist(), strict=True):
        if round(count):
            yield (
                f"The column '{variable.name}' seems to have another unit or other codes at "
                f"{_in_words(cohort, [], round(count))}. Secure sums hide which. Such a site is "
                "told so, in its own log and page, with the line of data.mapping that settles it."
            )


def _sites(cohort: Cohort, place: int, marked: Callable[[Marks], int]) -> list[str]:
    return [name for name, site in cohort.sites.items() if marked(site.figures[place].marks)]


def _in_words(cohort: Cohort, sites: list[str], count: int) -> str:
    return some(sites) or f"{count} of the {cohort.overall.size.sites} sites"


def _mapping(sites: list[str], column: str, key: str, value: str | None) -> str:
    change = _quoted(value) if value else '{ "TEXT" = 1 }'
    site = _quoted(sites[0] if sites else "SITE")
    return f"data.mapping = [{{ site = {site}, column = {_quoted(column)}, {key} = {change} }}]"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
