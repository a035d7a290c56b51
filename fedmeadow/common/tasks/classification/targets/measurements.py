"""Tells labels that measure something, such as ages, from numbered classes."""

import re
from collections import Counter
from collections.abc import Mapping

from fedmeadow.common.names.column_roles import words_of
from fedmeadow.common.tasks.labels import NUMBER, LabelForm, Labels

_FEW_GRADES = 10  # such as 0, 0.5, 1, 2 and 3
_FEW_CODES = 20
_FEW_EXAMPLES = 5
_MEASURES = re.compile(r"age|alter|(year|month|week|day|hour)s?|duration|length|[wh]eight|count")


def measurement_doubt(labels: Labels) -> str:
    """Return a refusal if the labels look like a measurement, and otherwise nothing."""
    if labels.form is LabelForm.CLASSES or labels.names:
        return ""
    cells = labels.cells[: labels.deciding]
    counts = Counter(cell for cell in cells if isinstance(cell, str | int | float))
    numbers = Counter[float]()
    words = []
    for cell, count in counts.items():
        if NUMBER.fullmatch(str(cell)):
            numbers[float(str(cell).replace(",", ".").replace("\N{MINUS SIGN}", "-"))] += count
        else:
            words.append(str(cell))
    # A few words may stand for missing values. One that lists several numbers shows findings.
    if len(words) > len(counts) / 10 or any(re.search("[,;|]", word) for word in words):
        return ""
    if not _measure(numbers, labels.heading):
        return ""
    return (
        f"{labels.title} has {len(numbers):,} different numbers in {len(cells):,} examples, so it "
        "looks like a measurement and is no column of classes. To predict it, set data.task = "
        '"regression". If each number is a class, set data.task = "single-label".'
    )


def _measure(counts: Mapping[float, int], heading: str) -> bool:
    """Say whether numbers that occur this often measure something."""
    distinct = len(counts)
    examples = sum(counts.values())
    if any(number % 1 for number in counts):
        return distinct > _FEW_GRADES or _FEW_GRADES / 2 < distinct > examples / 3
    if distinct <= _FEW_CODES:
        return False
    if any(map(_MEASURES.fullmatch, words_of(heading))):
        return True
    # Classes are numbered from 0 or 1, and a site may lack some of them.
    lowest = sum(number <= max(counts) / 10 for number in counts)
    if min(counts) >= 0 and lowest > distinct / 20 and max(counts) < 4 * distinct:
        return False
    # A measurement thins out towards its ends, or fills its range unevenly.
    rare = sum(count < _FEW_EXAMPLES for count in counts.values())
    fills_range = distinct > 0.8 * (max(counts) - min(counts))
    is_uneven = max(counts.values()) > 1.5 * min(counts.values())
    return rare > distinct / 10 or (fills_range and is_uneven)
