"""What a column of a table can hold, and the limits on a table's width."""

from typing import Literal

MOST_COLUMNS = 5_000
MOST_CATEGORIES = 1_000  # of one column

Holds = Literal[
    "numbers",
    "yes-no",
    "categories",
    "nothing",
    "identifiers",
    "patients",
    "dates",
    "prose",
    "many categories",
]
Remark = Literal[
    "gives the label away", "never repeats", "leading zeros", "sentinel", "one for each patient"
]
