"""Work on a model's arrays side by side. NumPy lets go of the interpreter while it computes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_MOST_THREADS = 4  # each holds several copies of its array


def for_each_array(work: Callable[[str], T], names: Sequence[str]) -> dict[str, T]:
    """The arrays must not depend on each other. Then no result depends on the threads."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        last_first = {name: threads.submit(work, name) for name in reversed(names)}  # the largest
        return {name: last_first[name].result() for name in names}
